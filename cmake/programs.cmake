# Dependencies and flags of our own programs. None of this reaches a consumer.
set(CMAKE_CXX_STANDARD 17 CACHE STRING "The C++ standard of the tests, benchmarks and examples")
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Speed is measured where extensions and distributions build: plain -O2, with no -march.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  add_compile_options(-O2)
endif()

find_package(Threads REQUIRED)
fakequant_require_json()
fakequant_require_cli11()
if(FAKEQUANT_BUILD_TESTS)
  fakequant_require_catch2()
endif()
if(FAKEQUANT_BUILD_BENCH)
  fakequant_require_benchmark()
  fakequant_require_libzip()
elseif(FAKEQUANT_BUILD_TESTS)
  fakequant_find_libzip()
endif()
if(FAKEQUANT_BUILD_EXAMPLES)
  fakequant_require_zlib()
  fakequant_require_fashion_mnist()
endif()

# After the downloads, so that other people's code is not held to our warnings.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic>")
if(FAKEQUANT_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()

# The mode in which the tests and examples use the library. The benchmarks are always header-only.
option(FAKEQUANT_HEADER_ONLY "Build the tests and examples without fakequant::compiled" OFF)
if(FAKEQUANT_HEADER_ONLY)
  set(fakequant_mode fakequant::fakequant)
else()
  set(fakequant_mode fakequant::compiled)
  get_directory_property(our_flags COMPILE_OPTIONS)
  target_compile_options(fakequant_compiled BEFORE PRIVATE ${our_flags})
endif()
