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
endfunction()
