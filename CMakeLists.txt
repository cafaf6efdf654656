cmake_minimum_required(VERSION 3.26)
project(jagged_ops LANGUAGES CXX)

option(JAGGED_OPS_WERROR "Treat compiler warnings as errors" OFF)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(default_isas baseline avx2 avx512)
else()
  set(default_isas neon)
endif()
set(JAGGED_OPS_CPU_ISAS "${default_isas}" CACHE STRING "Instruction sets to build CPU kernels for")
set(JAGGED_OPS_CUDA AUTO CACHE STRING "Build CUDA kernels: ON, OFF, or AUTO for when nvcc is found")
set(JAGGED_OPS_CUDA_ARCHS default CACHE STRING "GPU architectures, such as 80,90, or native")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(native ${PROJECT_SOURCE_DIR}/xla_ffi)
include_directories(${native})
set(warnings -Wall -Wextra)
if(JAGGED_OPS_WERROR)
  list(APPEND warnings -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")

file(GLOB runtime_sources CONFIGURE_DEPENDS ${native}/runtime/*.cc)
add_library(runtime OBJECT ${runtime_sources})

# Gives `target` the shared runtime, and hides every symbol but the entry point.
function(make_backend target)
  target_link_libraries(${target} PRIVATE runtime)
  target_link_options(${target} PRIVATE
    "LINKER:--version-script=${native}/runtime/exports.map" "LINKER:--no-undefined")
endfunction()

include(cmake/bindings.cmake)
include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
