# Builds the probe twice: on the headers in RELEASED, and on today's with the kernels in TODAYS_BUILD.
cmake_minimum_required(VERSION 3.18)
project(probe LANGUAGES CXX)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(nlohmann_json REQUIRED)

function(add_probe name root)
  add_executable(${name} main.cpp)
  target_include_directories(${name} PRIVATE ${root}/include)
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_compile_options(${name} PRIVATE -ffp-contract=off)
  target_link_libraries(${name} PRIVATE Eigen3::Eigen nlohmann_json::nlohmann_json)
endfunction()

add_probe(released ${RELEASED})
add_probe(today ${PROJECT_SOURCE_DIR}/../../..)
target_compile_definitions(today PRIVATE FAKEQUANT_COMPILED)
target_link_libraries(today PRIVATE ${TODAYS_BUILD}/libfakequant_compiled.a)
