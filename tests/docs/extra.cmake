# Compiles every C++ block of the manual.
#
# A block with an #include is a file of its own, and is run if it has a main. Any other is a run of
# statements, which sees the names in given.hpp and those of the earlier blocks on its page. A
# block that includes extending.hpp is a program of its own, so that the others build without it.

# Writes the source only if it has changed.
function(add_manual_program name code)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  file(WRITE ${source}.new "${code}")
  configure_file(${source}.new ${source} COPYONLY)
  add_executable(test_${name} ${source})
  target_compile_options(test_${name} PRIVATE ${FAKEQUANT_TEST_OPTIMIZATION})
  target_precompile_headers(test_${name} REUSE_FROM test_precompiled)
  add_test(NAME ${name} COMMAND test_${name})
endfunction()

# Adds the programs of the manual under this root, and the target PREFIX_manual, which builds them.
function(add_manual prefix root)
  file(GLOB pages CONFIGURE_DEPENDS ${root}/docs/*.md ${root}/README.md)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
  add_custom_target(${prefix}_manual)
  set(includes "#include \"docs/given.hpp\"\n")
  set(code "")
  set(number 0)
  foreach(page ${pages})
    get_filename_component(name ${page} NAME)
    file(READ ${page} rest)
    set(statements "")
    set(closing "")
    while(TRUE)
      string(FIND "${rest}" "```cpp\n" start)
      if(start EQUAL -1)
        break()
      endif()
      math(EXPR start "${start} + 7")
      string(SUBSTRING "${rest}" ${start} -1 rest)
      string(FIND "${rest}" "```" length)
      string(SUBSTRING "${rest}" 0 ${length} block)
      math(EXPR number "${number} + 1")
      if(block MATCHES "#include <fakequant/extending.hpp>")
        add_manual_program(${prefix}_${number} "${block}")
        target_link_libraries(test_${prefix}_${number} PRIVATE test_settings)
        add_dependencies(${prefix}_manual test_${prefix}_${number})
      elseif(block MATCHES "#include")
        string(REGEX MATCHALL "#include [^\n]*\n" lines "${block}")
        string(APPEND includes ${lines})
        string(REGEX REPLACE "#include [^\n]*\n" "" block "${block}")
        string(APPEND code "namespace block${number} {  // ${name}\n${block}}\n")
        if(block MATCHES "int main\\(\\)")
          string(APPEND code "TEST_CASE(\"program ${number}, in ${name}, succeeds\") {\n"
                             "  CHECK(block${number}::main() == 0);\n}\n")
        endif()
      else()
        string(APPEND statements "{\n${block}")
        string(APPEND closing "}")
      endif()
    endwhile()
    if(closing)
      string(MAKE_C_IDENTIFIER ${name} identifier)
      string(APPEND code "struct ${identifier} : Given {\n  void run();\n};\n"
                         "void ${identifier}::run() {\n${statements}${closing}\n}\n")
    endif()
  endforeach()

  add_manual_program(${prefix} "${includes}\n${code}")
  target_link_libraries(test_${prefix} PRIVATE test_support)
  # A snippet shows how to get a result, and need not use it.
  target_compile_options(test_${prefix} PRIVATE -Wno-unused)
  add_dependencies(${prefix}_manual test_${prefix})
endfunction()

add_manual(docs ${PROJECT_SOURCE_DIR})
# tests/release/run sets this for one run of CMake.
if(FAKEQUANT_RELEASED_MANUAL)
  add_manual(released ${FAKEQUANT_RELEASED_MANUAL})
  unset(FAKEQUANT_RELEASED_MANUAL CACHE)
endif()
