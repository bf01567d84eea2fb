# Tests of what the compiler accepts, refuses and reads. None of them builds anything.
set(compile ${CMAKE_CXX_COMPILER} -std=c++17 -DFAKEQUANT_COMPILED -I${PROJECT_SOURCE_DIR}/include
  "-I$<JOIN:$<TARGET_PROPERTY:Eigen3::Eigen,INTERFACE_INCLUDE_DIRECTORIES>,$<SEMICOLON>-I>")

# Compiles misuse.cpp with this macro. With a pattern, the compiler's message must match it.
function(add_misuse_test macro)
  string(TOLOWER misuse_${macro} name)
  add_test(NAME ${name} COMMAND_EXPAND_LISTS COMMAND ${compile} -fsyntax-only -Wfatal-errors
    -D${macro} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/misuse.cpp)
  set_tests_properties(${name} PROPERTIES LABELS consumer)
  set_property(TEST ${name} PROPERTY PASS_REGULAR_EXPRESSION ${ARGN})
endfunction()

add_misuse_test(NONE)
add_misuse_test(COUNT_OUTSIDE_ITS_ENUM "must end with its count")
add_misuse_test(TOO_MANY_SUMS "at most kMaxOperands")
add_misuse_test(INPUT_LEFT_OUT "a run needs each input")
add_misuse_test(PARAMETER_READ_AS_AN_INPUT "error: cannot (convert|initialize)[^\n]*Input")

file(GLOB public_headers ${PROJECT_SOURCE_DIR}/include/fakequant/compat/*.hpp)
add_test(NAME compiled_mode_reads_no_kernel COMMAND_EXPAND_LISTS
  COMMAND ${compile} -MM -x c++ ${PROJECT_SOURCE_DIR}/include/fakequant/fakequant.hpp ${public_headers})
set_tests_properties(compiled_mode_reads_no_kernel PROPERTIES
  LABELS consumer FAIL_REGULAR_EXPRESSION "fakequant/(kernels/|simd/pack)")
