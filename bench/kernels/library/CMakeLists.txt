# Adds NAME_cases, the compiled cases, and the shared library NAME.so, which has a C interface to
# them. The other arguments are the targets that provide fakequant's headers.
function(fakequant_add_kernel_library name)
  add_library(${name}_cases OBJECT EXCLUDE_FROM_ALL cases.cpp)
  target_link_libraries(${name}_cases PUBLIC ${ARGN} Threads::Threads)
  add_library(${name} MODULE EXCLUDE_FROM_ALL interface.cpp)
  target_link_libraries(${name} PRIVATE ${name}_cases)
  set_target_properties(${name} ${name}_cases PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  set_target_properties(${name} PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
  # Only the C interface is exported, so two of these share no code or state in one process.
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    target_link_options(${name} PRIVATE
      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  endif()
endfunction()

# The kernel benchmark runs the same object code, and bench/peers/run finds the library beside it.
fakequant_add_kernel_library(fakequant_kernels fakequant::fakequant)
target_link_libraries(fakequant_bench_kernels PRIVATE fakequant_kernels_cases)
add_dependencies(fakequant_bench_kernels fakequant_kernels)

# bench/against_release sets this to the include folder of another commit.
if(FAKEQUANT_RELEASE_HEADERS)
  add_library(fakequant_release_headers INTERFACE)
  target_include_directories(fakequant_release_headers INTERFACE ${FAKEQUANT_RELEASE_HEADERS})
  fakequant_add_kernel_library(fakequant_release_kernels fakequant_release_headers Eigen3::Eigen)
endif()

# bench/debug_build compares these two, in a Debug build.
fakequant_add_kernel_library(fakequant_debug_kernels fakequant::compiled)
fakequant_add_kernel_library(fakequant_optimized_kernels fakequant::compiled)
target_compile_options(fakequant_optimized_kernels_cases PUBLIC -O2 -DNDEBUG)
