# pytorch/ and mpi/ are projects of their own, and are not built from here.
foreach(example quick_start custom_op)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE ${fakequant_mode})
endforeach()

file(GLOB fashion_mnist_sources CONFIGURE_DEPENDS fashion_mnist/*.cpp)
add_executable(fashion_mnist ${fashion_mnist_sources})
target_link_libraries(fashion_mnist PRIVATE
  ${fakequant_mode} CLI11::CLI11 nlohmann_json::nlohmann_json Threads::Threads ZLIB::ZLIB)
set_property(SOURCE fashion_mnist/main.cpp PROPERTY COMPILE_DEFINITIONS
  FASHION_MNIST_DIR="${FAKEQUANT_FASHION_MNIST_DIR}")
