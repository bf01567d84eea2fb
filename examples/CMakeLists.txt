# pytorch/ and mpi/ are projects of their own, and are not built from here.
add_executable(fashion_mnist
  fashion_mnist/dataset.cpp fashion_mnist/main.cpp fashion_mnist/network.cpp
  fashion_mnist/training.cpp)
target_link_libraries(fashion_mnist PRIVATE
  fakequant::fakequant CLI11::CLI11 nlohmann_json::nlohmann_json Threads::Threads ZLIB::ZLIB)
set_property(SOURCE fashion_mnist/main.cpp PROPERTY COMPILE_DEFINITIONS
  FASHION_MNIST_DIR="${FAKEQUANT_FASHION_MNIST_DIR}")
