cmake_minimum_required(VERSION 3.18)
project(fakequant_mpi LANGUAGES CXX)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED)
add_subdirectory(../.. fakequant)

add_executable(calibrate calibrate.cpp)
target_link_libraries(calibrate PRIVATE fakequant::fakequant MPI::MPI_CXX)
