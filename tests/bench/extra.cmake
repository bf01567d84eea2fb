# The tests of .npz files need libzip. A build of the benchmarks always has it, and a cross build
# of the tests alone may not.
if(TARGET libzip::zip)
  target_sources(test_bench PRIVATE ${CMAKE_CURRENT_LIST_DIR}/native/npz.cpp)
  target_link_libraries(test_bench PRIVATE libzip::zip)
else()
  message(STATUS "fakequant: libzip is not installed; the tests of .npz files are left out")
endif()

# An emulator ignores a limit on the address space, and a sanitizer aborts on it.
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT CMAKE_CROSSCOMPILING
   AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  target_sources(test_bench PRIVATE ${CMAKE_CURRENT_LIST_DIR}/native/limits.cpp)
endif()
