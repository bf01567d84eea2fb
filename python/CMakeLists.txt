# The libraries of the Python package. pip runs this, through scikit-build-core.
cmake_minimum_required(VERSION 3.24...3.31)
project(fakequant_torch LANGUAGES CXX)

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

add_ops(_cpu src/ops.cpp src/parameters.cpp src/algorithms.cpp src/deploy.cpp)
install(TARGETS _cpu DESTINATION fakequant_torch/ops)
