# Build outside this folder:  cmake -S EXPORT_FOLDER -B build && cmake --build build
# It needs cuda.h and the driver's library, and no CUDA compiler.
cmake_minimum_required(VERSION 3.18)
project(prefix_kernels C CXX)

find_path(CUDA_INCLUDE_DIR cuda.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include REQUIRED)
find_library(CUDA_DRIVER_LIBRARY NAMES cuda libcuda.so.1 HINTS ENV CUDA_HOME /usr/local/cuda
             PATH_SUFFIXES lib64/stubs REQUIRED)

add_library(prefix_launcher STATIC prefix.c)
set_target_properties(prefix_launcher PROPERTIES C_STANDARD 99 POSITION_INDEPENDENT_CODE ON)
target_include_directories(prefix_launcher PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(prefix_launcher SYSTEM PUBLIC ${CUDA_INCLUDE_DIR})
target_link_libraries(prefix_launcher PUBLIC ${CUDA_DRIVER_LIBRARY})

add_executable(prefix_example example.cpp)
target_compile_features(prefix_example PRIVATE cxx_std_17)
target_link_libraries(prefix_example PRIVATE prefix_launcher)
