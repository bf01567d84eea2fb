# Tests that build the project in this folder apart from our own build.
set(consumer_eigen_dir ${Eigen3_DIR})
if(NOT consumer_eigen_dir)
  # Eigen was downloaded: show it to the consumers as if it were installed.
  set(consumer_eigen_dir ${CMAKE_CURRENT_BINARY_DIR}/eigen-package)
  file(GENERATE OUTPUT ${consumer_eigen_dir}/Eigen3Config.cmake CONTENT "set(Eigen3_VERSION 3.4)
add_library(Eigen3::Eigen INTERFACE IMPORTED)
target_include_directories(Eigen3::Eigen INTERFACE
  \"$<TARGET_PROPERTY:Eigen3::Eigen,INTERFACE_INCLUDE_DIRECTORIES>\")\n")
endif()

function(add_consumer_test route program)
  cmake_parse_arguments(PARSE_ARGV 2 is COMPILED "" "")
  set(name consumer_${route}_${program})
  set(mode fakequant)
  if(is_COMPILED)
    string(APPEND name _compiled)
    set(mode compiled)
  endif()
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -DROUTE=${route} -DPROGRAM=${program} -DMODE=${mode}
    -DSOURCE=${PROJECT_SOURCE_DIR} -DWORK=${CMAKE_CURRENT_BINARY_DIR}/${name}
    -DVERSION=${PROJECT_VERSION} -DGENERATOR=${CMAKE_GENERATOR} -DCOMPILER=${CMAKE_CXX_COMPILER}
    -DCPACK=${CMAKE_CPACK_COMMAND} -DEigen3_DIR=${consumer_eigen_dir}
    -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/check.cmake)
  set_tests_properties(${name} PROPERTIES LABELS consumer SKIP_REGULAR_EXPRESSION "\\*Skipped")
endfunction()

# The other two routes get the target as our own tests do. This is the longest test, so it goes first.
add_consumer_test(install all COMPILED)
set_property(TEST consumer_install_all_compiled PROPERTY COST 100)
add_consumer_test(install first_program)
add_consumer_test(cpack minimal)
add_consumer_test(git minimal)
add_consumer_test(subdirectory no_exceptions)
add_consumer_test(subdirectory fast_math)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_consumer_test(subdirectory mixed_march)
endif()
