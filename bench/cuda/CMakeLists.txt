# The tests and the benchmark that need nvcc, as a project of their own. ./run builds and runs it.
cmake_minimum_required(VERSION 3.24...3.31)
set(CMAKE_CUDA_ARCHITECTURES native CACHE STRING "The GPUs to compile for")
project(fakequant_cuda LANGUAGES CXX CUDA)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(FAKEQUANT_BUILD_TESTS ON CACHE BOOL "" FORCE)
add_subdirectory(${root} fakequant EXCLUDE_FROM_ALL)
fakequant_require_benchmark()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
# The last two are for Eigen, which calls the standard library from device code.
set(nvcc_flags -Xcompiler=-Wall,-Wextra --expt-relaxed-constexpr -diag-suppress=20012)
if(FAKEQUANT_WERROR)
  list(APPEND nvcc_flags -Werror=all-warnings)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")

add_library(gpu_device OBJECT ${root}/tests/cuda/gpu_device.cu)
target_include_directories(gpu_device PRIVATE ${root}/tests)
target_link_libraries(gpu_device PRIVATE fakequant::fakequant)

add_executable(test_cuda ${root}/tests/ops/cuda_on_host.cpp)
target_compile_definitions(test_cuda PRIVATE FAKEQUANT_TEST_ON_GPU)
target_link_libraries(test_cuda PRIVATE gpu_device test_support)

add_executable(fakequant_bench_cuda main.cu)
target_link_libraries(fakequant_bench_cuda PRIVATE fakequant::fakequant benchmark::benchmark)
