# The libraries of the Python package. pip runs this, through scikit-build-core.
cmake_minimum_required(VERSION 3.24...3.31)
project(fakequant_torch LANGUAGES CXX)

# Under pip, version.py has chosen.
if(SKBUILD_PROJECT_VERSION_FULL MATCHES "\\+cuda$" OR FAKEQUANT_CUDA)
  # With no GPU to ask, the driver compiles the kernels for whichever it meets.
  execute_process(COMMAND nvidia-smi --list-gpus OUTPUT_VARIABLE gpus ERROR_QUIET)
  if(DEFINED ENV{CUDAARCHS}) # CMake reads that only in a new build folder
    set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
  elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-virtual)
    if(gpus MATCHES "^GPU")
      set(CMAKE_CUDA_ARCHITECTURES native)
    endif()
  endif()
  enable_language(CUDA)
  set(FAKEQUANT_CUDA_PARTS 0 1 CACHE STRING "The package takes no doubles")
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
endif()

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
add_subdirectory(.. fakequant EXCLUDE_FROM_ALL)

# PyTorch's own CMake package would ask for a CUDA toolkit even where nothing needs one.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -c
  "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0], end='')"
  OUTPUT_VARIABLE torch_dir COMMAND_ERROR_IS_FATAL ANY)

# Adds NAME.so, which registers its ops when it is loaded.
function(add_ops name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "")
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_compile_options(${name} PRIVATE -O2)
  target_compile_definitions(${name} PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
  target_include_directories(${name} SYSTEM PRIVATE ${torch_dir}/include)
  target_link_directories(${name} PRIVATE ${torch_dir}/lib)
  target_link_libraries(${name} PRIVATE fakequant::compiled torch_cpu)
endfunction()

add_ops(_cpu src/cpu.cpp src/parameters.cpp src/algorithms.cpp src/deploy.cpp)
fakequant_require_json()
target_link_libraries(_cpu PRIVATE nlohmann_json::nlohmann_json)
install(TARGETS _cpu DESTINATION fakequant_torch/ops)

if(CMAKE_CUDA_COMPILER_LOADED)
  add_ops(_cuda src/cuda.cpp)
  target_compile_definitions(_cuda PRIVATE USE_CUDA)
  target_link_libraries(_cuda PRIVATE fakequant::cuda_compiled torch_cuda)
  install(TARGETS _cuda DESTINATION fakequant_torch/ops)
endif()

# For the tests, which build it themselves.
if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/tests)
  include(../tests/cuda/host_kernels.cmake)
  add_host_kernels(host_kernels 0 1)
  add_ops(_host tests/host_ops.cpp)
  target_include_directories(_host PRIVATE src)
  target_link_libraries(_host PRIVATE host_kernels)
  set_target_properties(host_kernels _host PROPERTIES EXCLUDE_FROM_ALL ON POSITION_INDEPENDENT_CODE ON)
endif()
