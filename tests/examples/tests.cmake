# Runs the example programs as their users do. CI's deploy stage runs the whole training.
add_test(NAME example_quick_start COMMAND quick_start)
add_test(NAME example_custom_op COMMAND custom_op)
# Steps of 0.5 and 2 over [-8, 7]: 1.25 / 0.5 ties to 2, and 5 and -20 are clipped.
set_property(TEST example_custom_op PROPERTY PASS_REGULAR_EXPRESSION
  "y  = 0.5 -1 1 3.5 0 0 2 -16\ndx = 1 2 3 0 5 6 7 0\n")
add_test(NAME example_fashion_mnist COMMAND ${CMAKE_CURRENT_LIST_DIR}/fashion_mnist.sh
  $<TARGET_FILE:fashion_mnist> ${FAKEQUANT_FASHION_MNIST_DIR})
add_test(NAME example_conv_net COMMAND ${CMAKE_CURRENT_LIST_DIR}/conv_net.sh
  $<TARGET_FILE:conv_net> ${FAKEQUANT_FASHION_MNIST_DIR})
