# Each fakequant_require_* function provides one dependency's usual target: from the installed
# package if there is one, else from a pinned download.
include(FetchContent)

# Downloads an archive, and adds its CMake project unless SOURCES_ONLY follows the hash.
macro(fakequant_download name url sha256)
  message(STATUS "fakequant: ${name} is not installed; downloading ${url}")
  set(subdirectory .)
  if("${ARGN}" STREQUAL SOURCES_ONLY)
    set(subdirectory no-cmake-project)
  endif()
  FetchContent_Declare(${name} URL ${url} URL_HASH SHA256=${sha256} SOURCE_SUBDIR ${subdirectory})
  FetchContent_MakeAvailable(${name})
endmacro()

function(fakequant_import_headers target directory)
  add_library(${target} INTERFACE IMPORTED GLOBAL)
  target_include_directories(${target} INTERFACE ${directory})
endfunction()

function(fakequant_require_eigen)
  if(TARGET Eigen3::Eigen)
    return()
  endif()
  # No version request takes both: `3.4` rejects Eigen 5, and `3.4...5` rejects 3.4.0.
  find_package(Eigen3 QUIET NO_MODULE)
  if(NOT Eigen3_FOUND)
    fakequant_download(eigen https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.gz
      8586084f71f9bde545ee7fa6d00288b264a2b7ac3607b974e54d13e7162c1c72 SOURCES_ONLY)
    fakequant_import_headers(Eigen3::Eigen ${eigen_SOURCE_DIR})
  elseif(Eigen3_VERSION VERSION_LESS 3.4)
    message(FATAL_ERROR "fakequant needs Eigen 3.4 or later, but ${Eigen3_DIR} has "
      "${Eigen3_VERSION}. Set Eigen3_DIR, or CMAKE_DISABLE_FIND_PACKAGE_Eigen3=ON to download one.")
  else()
    message(STATUS "fakequant: using Eigen ${Eigen3_VERSION}")
  endif()
endfunction()

function(fakequant_require_catch2)
  find_package(Catch2 QUIET)
  if(Catch2_FOUND)
    message(STATUS "fakequant: using Catch2 ${Catch2_VERSION}")
  else()
    fakequant_download(catch2 https://github.com/catchorg/Catch2/archive/refs/tags/v3.7.1.tar.gz
      c991b247a1a0d7bb9c39aa35faf0fe9e19764213f28ffba3109388e62ee0269c)
  endif()
endfunction()

function(fakequant_require_benchmark)
  find_package(benchmark QUIET)
  if(NOT benchmark_FOUND)
    set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
    set(BENCHMARK_ENABLE_TESTING OFF)
    set(BENCHMARK_ENABLE_INSTALL OFF)
    set(BENCHMARK_ENABLE_WERROR OFF)
    fakequant_download(benchmark https://github.com/google/benchmark/archive/refs/tags/v1.8.3.tar.gz
      6bc180a57d23d4d9515519f92b0c83d61b05b5bab188961f36ac7b06b0d9e9ce)
  endif()
endfunction()

function(fakequant_require_json)
  find_package(nlohmann_json 3.9 QUIET)
  if(NOT TARGET nlohmann_json::nlohmann_json)
    fakequant_download(json https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
      d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d SOURCES_ONLY)
    fakequant_import_headers(nlohmann_json::nlohmann_json ${json_SOURCE_DIR}/include)
  endif()
endfunction()

function(fakequant_require_cli11)
  find_package(CLI11 2.1 QUIET)
  if(NOT TARGET CLI11::CLI11)
    fakequant_download(cli11 https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
      f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a SOURCES_ONLY)
    fakequant_import_headers(CLI11::CLI11 ${cli11_SOURCE_DIR}/include)
  endif()
endfunction()

function(fakequant_require_zlib)
  find_package(ZLIB QUIET)
  if(NOT TARGET ZLIB::ZLIB)
    set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
    set(ZLIB_BUILD_EXAMPLES OFF)
    set(SKIP_INSTALL_ALL ON)
    fakequant_download(zlib https://github.com/madler/zlib/releases/download/v1.3.1/zlib-1.3.1.tar.gz
      9a93b2b7dfdac77ceba5a558a580e74667dd6fede4585b91eefb60f03b72df23)
    add_library(ZLIB::ZLIB ALIAS zlibstatic)
  endif()
endfunction()

# Provides libzip::zip if it is installed for the machine that is built for. Debian's CMake package
# is of no use here: it fails unless libzip's programs are installed too.
function(fakequant_find_libzip)
  find_path(FAKEQUANT_LIBZIP_INCLUDE_DIR zipconf.h DOC "The folder of libzip's headers")
  find_library(FAKEQUANT_LIBZIP_LIBRARY zip DOC "The libzip library")
  if(NOT TARGET libzip::zip AND FAKEQUANT_LIBZIP_INCLUDE_DIR AND FAKEQUANT_LIBZIP_LIBRARY)
    fakequant_import_headers(libzip::zip ${FAKEQUANT_LIBZIP_INCLUDE_DIR})
    target_link_libraries(libzip::zip INTERFACE ${FAKEQUANT_LIBZIP_LIBRARY})
  endif()
endfunction()

function(fakequant_require_libzip)
  fakequant_find_libzip()
  if(TARGET libzip::zip)
    return()
  endif()
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  foreach(option BUILD_SHARED_LIBS BUILD_TOOLS BUILD_REGRESS BUILD_OSSFUZZ BUILD_EXAMPLES BUILD_DOC
          LIBZIP_DO_INSTALL ENABLE_BZIP2 ENABLE_LZMA ENABLE_ZSTD ENABLE_COMMONCRYPTO ENABLE_GNUTLS
          ENABLE_MBEDTLS ENABLE_OPENSSL ENABLE_WINDOWS_CRYPTO)
    set(${option} OFF)
  endforeach()
  fakequant_download(libzip https://libzip.org/download/libzip-1.11.3.tar.xz
    9509d878ba788271c8b5abca9cfde1720f075335686237b7e9a9e7210fe67c1b)
endfunction()

# Sets the cache variable FAKEQUANT_FASHION_MNIST_DIR to a folder that holds the data set.
function(fakequant_require_fashion_mnist)
  find_path(FAKEQUANT_FASHION_MNIST_DIR train-images-idx3-ubyte.gz
    PATHS /usr/share/datasets/fashion-mnist NO_DEFAULT_PATH DOC "The folder of Fashion-MNIST")
  if(FAKEQUANT_FASHION_MNIST_DIR)
    return()
  endif()
  set(folder ${PROJECT_BINARY_DIR}/fashion-mnist)
  set(revision b2617bb6d3ffa2e429640350f613e3291e10b141)
  set(url https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/${revision}/data/fashion)
  set(names train-images-idx3 train-labels-idx1 t10k-images-idx3 t10k-labels-idx1)
  set(published_md5 8d4fb7e6c68d591d4c3dfef9ec88bf0d 25c81989df183df01b3e8a0aad5dffbe
                    bef4ecab320f06d8554ea6380940ec79 bb300cfdad3c16e7a12a480ee83cd310)
  message(STATUS "fakequant: Fashion-MNIST is not installed; downloading 30 MB from ${url}")
  foreach(name md5 IN ZIP_LISTS names published_md5)
    file(DOWNLOAD ${url}/${name}-ubyte.gz ${folder}/${name}-ubyte.gz
         EXPECTED_MD5 ${md5} TLS_VERIFY ON INACTIVITY_TIMEOUT 60)
  endforeach()
  set_property(CACHE FAKEQUANT_FASHION_MNIST_DIR PROPERTY VALUE ${folder})
endfunction()
