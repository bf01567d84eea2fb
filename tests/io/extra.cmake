# Opt-in, with clang: `cmake --build DIR --target fuzz` runs each fuzzer for FAKEQUANT_FUZZ_SECONDS.
if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  set(FAKEQUANT_FUZZ_SECONDS 60 CACHE STRING "How long the target `fuzz` runs each fuzzer")
  set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
  add_custom_target(fuzz)
  file(GLOB fuzzers CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/fuzz/*.cpp)
  foreach(source IN LISTS fuzzers)
    get_filename_component(name ${source} NAME_WE)
    add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${source})
    target_include_directories(fuzz_${name} PRIVATE ${PROJECT_SOURCE_DIR}/bench)
    target_link_libraries(fuzz_${name} PRIVATE test_settings)
    target_compile_options(fuzz_${name} PRIVATE -O1 -gline-tables-only ${sanitizers})
    target_link_options(fuzz_${name} PRIVATE ${sanitizers})
    file(GLOB words ${CMAKE_CURRENT_LIST_DIR}/fuzz/${name}.dict)
    list(TRANSFORM words PREPEND -dict=)
    add_custom_target(run_fuzz_${name} USES_TERMINAL
      COMMAND ${CMAKE_COMMAND} -E make_directory corpus_${name}
      COMMAND fuzz_${name} -max_total_time=${FAKEQUANT_FUZZ_SECONDS} ${words} corpus_${name}
              ${CMAKE_CURRENT_LIST_DIR}/data ${CMAKE_CURRENT_SOURCE_DIR}/bench/data)
    add_dependencies(fuzz run_fuzz_${name})
  endforeach()
endif()
