# pytorch/ and mpi/ are projects of their own, and are not built from here.
foreach(example quick_start custom_op)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE ${fakequant_mode})
endforeach()

# Both networks read the same data, and share their loops.
add_library(fashion_loops STATIC fashion_mnist/dataset.cpp fashion_mnist/loops.cpp)
target_link_libraries(fashion_loops PUBLIC
  ${fakequant_mode} CLI11::CLI11 nlohmann_json::nlohmann_json Threads::Threads ZLIB::ZLIB)
foreach(example fashion_mnist conv_net)
  file(GLOB sources CONFIGURE_DEPENDS ${example}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/(dataset|loops)\\.cpp$|/conv_net/(block|convolution|network)\\.cpp$")
  add_executable(${example} ${sources})
  target_link_libraries(${example} PRIVATE fashion_loops)
  set_property(SOURCE ${example}/main.cpp PROPERTY COMPILE_DEFINITIONS
    FASHION_MNIST_DIR="${FAKEQUANT_FASHION_MNIST_DIR}")
endforeach()

# A benchmark has these too.
add_library(conv_net_layers STATIC conv_net/block.cpp conv_net/convolution.cpp conv_net/network.cpp)
target_link_libraries(conv_net_layers PUBLIC fashion_loops)
target_link_libraries(conv_net PRIVATE conv_net_layers)
