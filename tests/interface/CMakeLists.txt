# A CPU back end of kernels that only the tests have.
cmake_minimum_required(VERSION 3.26)
project(jagged_ops_interface LANGUAGES CXX)

set(JAGGED_OPS_WERROR ON)
include(../../cmake/native.cmake)
write_views(${CMAKE_BINARY_DIR}/own_views ${CMAKE_CURRENT_LIST_DIR}/declarations.py)

file(GLOB cpu_runtime ${native}/runtime/cpu/*.cc)
add_library(trial MODULE kernels.cc ${cpu_runtime})
make_backend(trial)
target_compile_definitions(trial PRIVATE JO_VECTOR_BYTES=16)
