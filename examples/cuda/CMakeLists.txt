# Part of the project in bench/cuda.
find_package(CUDAToolkit REQUIRED)
add_executable(train_on_gpu train.cpp)
target_link_libraries(train_on_gpu PRIVATE fakequant::cuda_compiled CUDA::cublas)
