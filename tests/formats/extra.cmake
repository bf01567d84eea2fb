# Opt-in: `cmake --build DIR --target sweep` puts all 2^32 floats through each named format.
add_executable(sweep_floats EXCLUDE_FROM_ALL ${CMAKE_CURRENT_LIST_DIR}/sweep/all_floats.cpp)
target_link_libraries(sweep_floats PRIVATE test_support CLI11::CLI11)
target_compile_options(sweep_floats PRIVATE -O1)
add_custom_target(sweep COMMAND sweep_floats USES_TERMINAL)
