# Adds the library NAME: the CUDA kernels for the host queue, with a file for each of the other
# arguments, which are parts of cuda/prebuilt.hpp.
function(add_host_kernels name)
  add_library(${name} STATIC)
  foreach(part ${ARGN})
    set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}_${part}.cpp)
    file(CONFIGURE OUTPUT ${source} CONTENT "#define FAKEQUANT_HOST_PART
#include \"cuda/host_queue.hpp\"
FAKEQUANT_CUDA_PART_${part}(template, fakequant::test::HostQueue);\n")
    target_sources(${name} PRIVATE ${source})
  endforeach()
  target_include_directories(${name} PUBLIC ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/..)
  target_link_libraries(${name} PUBLIC fakequant::compiled)
endfunction()
