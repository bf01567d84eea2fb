add_executable(fakequant_bench_rounding rounding/main.cpp)
target_include_directories(fakequant_bench_rounding PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(fakequant_bench_rounding PRIVATE
  fakequant::fakequant benchmark::benchmark CLI11::CLI11 nlohmann_json::nlohmann_json
  libzip::zip)

file(GLOB kernel_benchmarks CONFIGURE_DEPENDS kernels/*.cpp)
if(kernel_benchmarks)
  add_executable(fakequant_bench_kernels ${kernel_benchmarks})
  target_compile_definitions(fakequant_bench_kernels PRIVATE EIGEN_USE_THREADS=)
  target_link_libraries(fakequant_bench_kernels PRIVATE
    fakequant::fakequant benchmark::benchmark Threads::Threads)
endif()

# It has every op, and so takes its kernels from the library that the tests use.
file(GLOB sweep_sources CONFIGURE_DEPENDS sweep/*.cpp)
add_executable(fakequant_bench_sweep EXCLUDE_FROM_ALL ${sweep_sources})
target_link_libraries(fakequant_bench_sweep PRIVATE ${fakequant_mode} CLI11::CLI11)

if(FAKEQUANT_BUILD_EXAMPLES)
  add_executable(fakequant_bench_conv_net EXCLUDE_FROM_ALL steps/conv_net.cpp)
  target_link_libraries(fakequant_bench_conv_net PRIVATE conv_net_layers)
endif()

if(FAKEQUANT_BUILD_TESTS)
  # The rest of the tool is tested in tests/bench. This checks that the timed columns are filled.
  add_test(NAME bench_rounding
    COMMAND fakequant_bench_rounding -q -f int4 -g channel -r stochastic --csv -)
  set_tests_properties(bench_rounding PROPERTIES PASS_REGULAR_EXPRESSION
    "int4,channel,stochastic,4.03125,[^\n]*[0-9],[0-9.]+,[0-9.]+\n")
endif()

add_subdirectory(kernels/library)
