# Each folder of tests is one Catch2 program, test_<folder>. The kernels are optimised, in
# fakequant::compiled; the tests themselves are built for compile time.
set(FAKEQUANT_TEST_OPTIMIZATION -O0 CACHE STRING "The optimisation flag of the test files")

add_library(test_settings INTERFACE)
target_include_directories(test_settings INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_settings INTERFACE
  EIGEN_USE_THREADS= FAKEQUANT_TEST_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(test_settings INTERFACE
  ${fakequant_mode} Catch2::Catch2 nlohmann_json::nlohmann_json Threads::Threads)

file(GENERATE OUTPUT precompiled.cpp CONTENT "")
add_library(test_precompiled OBJECT ${CMAKE_CURRENT_BINARY_DIR}/precompiled.cpp)
target_link_libraries(test_precompiled PRIVATE test_settings)
target_compile_options(test_precompiled PRIVATE ${FAKEQUANT_TEST_OPTIMIZATION})
target_precompile_headers(test_precompiled PRIVATE support/precompiled.hpp)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_link_libraries(test_support PUBLIC test_settings)
target_compile_options(test_support PRIVATE ${FAKEQUANT_TEST_OPTIMIZATION})
target_precompile_headers(test_support REUSE_FROM test_precompiled)
set_source_files_properties(support/main.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
# Unoptimised, these two would take a third of the tests' time.
if(NOT MSVC)
  set_source_files_properties(support/generators.cpp support/reference.cpp PROPERTIES
    SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O2;-ffp-contract=off")
endif()

# These take minutes under an emulator or a sanitizer.
if(CMAKE_CROSSCOMPILING OR CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  set(left_out "~[slow]~[.]")  # with any filter, Catch2 v2 would run the hidden ones
endif()

foreach(folder core ops observers algorithms quantizers formats compat deploy io bench docs)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(sources)
    add_executable(test_${folder} ${sources})
    target_link_libraries(test_${folder} PRIVATE test_support)
    target_compile_options(test_${folder} PRIVATE ${FAKEQUANT_TEST_OPTIMIZATION})
    target_precompile_headers(test_${folder} REUSE_FROM test_precompiled)
    # As one file, a folder's tests share their templates, and compile three times as fast.
    set_target_properties(test_${folder} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
    add_test(NAME ${folder} COMMAND test_${folder} ${left_out})
  endif()
  # A folder's own additions, such as opt-in targets.
  include(${CMAKE_CURRENT_SOURCE_DIR}/${folder}/extra.cmake OPTIONAL)
endforeach()

# The CUDA ops, with their kernels on the host. Those have no vector code and start no threads.
if(NOT CMAKE_CROSSCOMPILING AND NOT FAKEQUANT_HEADER_ONLY)
  include(cuda/host_kernels.cmake)
  add_host_kernels(host_kernels 0 1 2)
  file(GLOB sources CONFIGURE_DEPENDS cuda/*.cpp)
  add_executable(test_cuda_on_host ${sources})
  target_link_libraries(test_cuda_on_host PRIVATE host_kernels test_support)
  target_precompile_headers(test_cuda_on_host REUSE_FROM test_precompiled)
  set_target_properties(test_cuda_on_host PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  foreach(target host_kernels test_cuda_on_host)
    target_compile_options(${target} PRIVATE ${FAKEQUANT_TEST_OPTIMIZATION})
  endforeach()
  add_test(NAME cuda_on_host COMMAND test_cuda_on_host ${left_out})
endif()

# The program of tests/release/run.
add_executable(release_probe EXCLUDE_FROM_ALL release/probe/main.cpp)
target_link_libraries(release_probe PRIVATE ${fakequant_mode} nlohmann_json::nlohmann_json)
target_compile_options(release_probe PRIVATE ${FAKEQUANT_TEST_OPTIMIZATION} -ffp-contract=off)

if(TARGET test_bench)
  target_include_directories(test_bench PRIVATE ${PROJECT_SOURCE_DIR}/bench)
  target_link_libraries(test_bench PRIVATE CLI11::CLI11)
endif()

if(NOT CMAKE_CROSSCOMPILING)
  include(compiling/tests.cmake)
  include(consumers/tests.cmake)
  if(FAKEQUANT_BUILD_EXAMPLES)
    include(examples/tests.cmake)
  endif()
endif()
