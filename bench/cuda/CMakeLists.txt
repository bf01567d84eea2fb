# The tests, the benchmark and the example that need nvcc, as a project of their own, for `./run gpu`.
cmake_minimum_required(VERSION 3.24...3.31)
if(NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES native CACHE STRING "The GPUs to compile for")
endif()
project(fakequant_cuda LANGUAGES CXX CUDA)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(CMAKE_CXX_STANDARD 17)
if(FAKEQUANT_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra;-Werror=all-warnings>")
endif()
set(FAKEQUANT_BUILD_TESTS ON CACHE BOOL "" FORCE)
add_subdirectory(${root} fakequant EXCLUDE_FROM_ALL)
fakequant_require_benchmark()
fakequant_require_json()

add_executable(test_cuda)
foreach(source gpu_device.cu trial.cpp same_bits.cpp edges.cpp real_gpu.cpp)
  target_sources(test_cuda PRIVATE ${root}/tests/cuda/${source})
endforeach()
target_compile_definitions(test_cuda PRIVATE FAKEQUANT_TEST_ON_GPU)
target_compile_options(test_cuda PRIVATE ${FAKEQUANT_TEST_OPTIMIZATION})
# A build for a virtual architecture is for reading, and puts all the kernels into gpu_device.ptx.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "^[0-9]+-virtual$")
  target_compile_definitions(test_cuda PRIVATE FAKEQUANT_TEST_ALL_KERNELS FAKEQUANT_CUDA_COMPILED)
  target_include_directories(test_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(test_cuda PRIVATE
    $<TARGET_PROPERTY:fakequant::cuda_compiled,INTERFACE_COMPILE_OPTIONS>)
  target_link_libraries(test_cuda PRIVATE test_support)
else()
  target_link_libraries(test_cuda PRIVATE test_support fakequant::cuda_compiled)
endif()

add_executable(fakequant_bench_cuda main.cpp)
target_link_libraries(fakequant_bench_cuda PRIVATE fakequant::cuda_compiled benchmark::benchmark)

add_subdirectory(${root}/examples/cuda example)

# Every public header compiles under nvcc, and so does the manual's code.
file(GLOB headers CONFIGURE_DEPENDS ${root}/include/fakequant/*.hpp ${root}/include/fakequant/io/*.hpp
  ${root}/include/fakequant/deploy/*.hpp ${root}/include/fakequant/compat/*.hpp)
list(TRANSFORM headers REPLACE "(.+)" "#include \"\\1\"\n")
file(READ ${root}/docs/cuda.md page)
string(REGEX REPLACE ".*```cuda\n" "" code "${page}")
string(REGEX REPLACE "```.*" "" code "${code}")
string(JOIN "" includes ${headers})
file(GENERATE OUTPUT every_header.cu CONTENT "${includes}${code}")
add_library(every_header OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/every_header.cu)
target_link_libraries(every_header PRIVATE fakequant::cuda_compiled nlohmann_json::nlohmann_json)
