cmake_minimum_required(VERSION 3.26)
project(jagged_ops LANGUAGES CXX)

option(JAGGED_OPS_WERROR "Treat compiler warnings as errors" OFF)
option(JAGGED_OPS_NATIVE "By default, build for this machine's processor and GPUs alone" OFF)
set(JAGGED_OPS_CUDA AUTO CACHE STRING "Build CUDA kernels: ON, OFF, or AUTO for when nvcc is found")
set(JAGGED_OPS_CUDA_ARCHS default CACHE STRING "GPU architectures, such as 80,90, or native")

include(cmake/native.cmake)
include(cmake/bindings.cmake)
include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
