# Build outside this folder:  cmake -S EXPORT_FOLDER -B build && cmake --build build
# It needs cuda.h and the driver's library, and no CUDA compiler.
cmake_minimum_required(VERSION 3.18)
project(gputune_kernels C CXX)

find_path(CUDA_INCLUDE_DIR cuda.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include REQUIRED)
find_library(CUDA_DRIVER_LIBRARY NAMES cuda libcuda.so.1 HINTS ENV CUDA_HOME /usr/local/cuda
             PATH_SUFFIXES lib64/stubs REQUIRED)

add_library(gputune_launcher STATIC gputune.c)
set_target_properties(gputune_launcher PROPERTIES C_STANDARD 99 POSITION_INDEPENDENT_CODE ON)
target_include_directories(gputune_launcher PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(gputune_launcher SYSTEM PUBLIC ${CUDA_INCLUDE_DIR})
target_link_libraries(gputune_launcher PUBLIC ${CUDA_DRIVER_LIBRARY})

add_executable(gputune_example example.cpp)
target_compile_features(gputune_example PRIVATE cxx_std_17)
target_link_libraries(gputune_example PRIVATE gputune_launcher)

add_executable(gputune_model_example model_example.c)
set_target_properties(gputune_model_example PROPERTIES C_STANDARD 99)
target_link_libraries(gputune_model_example PRIVATE gputune_launcher)

# With no build type nothing is optimised, and the weights' checksum would take seconds.
if(NOT CMAKE_BUILD_TYPE AND NOT MSVC)
  target_compile_options(gputune_launcher PRIVATE -O2)
endif()
