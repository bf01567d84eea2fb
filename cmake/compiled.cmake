# Adds fakequant::compiled: the kernels as a static library, which is built only if it is linked.
# The installed package holds its source, and calls this too.
function(fakequant_add_compiled include_dir)
  add_library(fakequant_compiled STATIC EXCLUDE_FROM_ALL ${include_dir}/fakequant/compiled.cpp)
  add_library(fakequant::compiled ALIAS fakequant_compiled)
  target_link_libraries(fakequant_compiled PUBLIC fakequant::fakequant)
  target_compile_definitions(fakequant_compiled PUBLIC FAKEQUANT_COMPILED)
  set_target_properties(fakequant_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON)
  if(NOT MSVC)
    # They come after the flags of the build type, and so win. Debug information for the kernels
    # would take longer to compile than they do.
    set(FAKEQUANT_KERNEL_OPTIMIZATION -O2 CACHE STRING "The flags of fakequant::compiled")
    target_compile_options(fakequant_compiled PRIVATE -g0 ${FAKEQUANT_KERNEL_OPTIMIZATION})
  endif()
  if(CMAKE_CUDA_COMPILER_LOADED)
    fakequant_add_cuda_compiled()
  endif()
endfunction()

# Adds fakequant::cuda_compiled, its counterpart for the ops on a GPU. The project must have enabled
# CUDA by then.
function(fakequant_add_cuda_compiled)
  set(FAKEQUANT_CUDA_PARTS 0 1 2 CACHE STRING "The parts of fakequant::cuda_compiled; 2 is for doubles")
  add_library(fakequant_cuda_compiled STATIC EXCLUDE_FROM_ALL)
  add_library(fakequant::cuda_compiled ALIAS fakequant_cuda_compiled)
  foreach(part ${FAKEQUANT_CUDA_PARTS})
    set(source ${CMAKE_CURRENT_BINARY_DIR}/fakequant_cuda_${part}.cu)
    file(CONFIGURE OUTPUT ${source} CONTENT
      "#define FAKEQUANT_CUDA_PART FAKEQUANT_CUDA_PART_${part}\n#include <fakequant/compiled.cu>\n")
    target_sources(fakequant_cuda_compiled PRIVATE ${source})
  endforeach()
  target_link_libraries(fakequant_cuda_compiled PUBLIC fakequant::compiled)
  target_compile_features(fakequant_cuda_compiled PUBLIC cuda_std_17)
  target_compile_definitions(fakequant_cuda_compiled INTERFACE FAKEQUANT_CUDA_COMPILED)
  target_include_directories(fakequant_cuda_compiled SYSTEM INTERFACE
    ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # The first two are for Eigen, which calls the standard library from device code.
  target_compile_options(fakequant_cuda_compiled
    PUBLIC "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-diag-suppress=20012>" PRIVATE -O2)
  set_target_properties(fakequant_cuda_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON)
endfunction()
