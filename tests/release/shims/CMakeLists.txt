# Replaces the released project: it builds the released tests and examples on the library in TODAY.
# TODAYS_BUILD holds today's programs.
cmake_minimum_required(VERSION 3.21)
project(released LANGUAGES CXX)

include(cmake/dependencies.cmake)
fakequant_require_eigen()
add_subdirectory(${TODAY} today)
get_directory_property(PROJECT_VERSION DIRECTORY ${TODAY} DEFINITION PROJECT_VERSION)

set(FAKEQUANT_BUILD_TESTS ON)
set(FAKEQUANT_BUILD_EXAMPLES ON)
# Again, because today's project has defined functions of the same names.
include(cmake/dependencies.cmake)
include(cmake/programs.cmake)
enable_testing()
add_subdirectory(tests)
add_subdirectory(examples)

# The tests run in compiled mode, and so does the long example. The other examples and the
# consumers are header-only.
add_library(todays_kernels STATIC IMPORTED GLOBAL)
set_target_properties(todays_kernels PROPERTIES
  IMPORTED_LOCATION ${TODAYS_BUILD}/libfakequant_compiled.a
  INTERFACE_COMPILE_DEFINITIONS FAKEQUANT_COMPILED)
target_link_libraries(test_settings INTERFACE todays_kernels)
target_link_libraries(fashion_mnist PRIVATE todays_kernels)

target_compile_definitions(test_bench PRIVATE
  TODAYS_TOOL="${TODAYS_BUILD}/bench/fakequant_bench_rounding")
add_test(NAME todays_fashion_mnist COMMAND ${PROJECT_SOURCE_DIR}/tests/examples/fashion_mnist.sh
  ${TODAYS_BUILD}/examples/fashion_mnist ${FAKEQUANT_FASHION_MNIST_DIR})
add_test(NAME example_mpi COMMAND ${CMAKE_COMMAND} -E env TODAY=${TODAY}
  FAKEQUANT_BUILD_DIR=${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/examples/mpi/run 2)
