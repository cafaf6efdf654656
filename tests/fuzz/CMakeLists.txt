# The fuzzer and its planted mistakes. With SANITIZE, the CPU kernels can be built under it too.
cmake_minimum_required(VERSION 3.26)
project(jagged_ops_fuzz LANGUAGES CXX)

set(JAGGED_OPS_WERROR ON)
include(../../cmake/native.cmake)
add_compile_options(-O1 -g1)
if(SANITIZE)
  # Checks as calls halve the build time. Prefetches may point anywhere, by design.
  add_compile_options(-fsanitize=${SANITIZE} -fno-sanitize-recover=all -fno-sanitize=vptr
    -fno-sanitize-address-use-after-scope --param=asan-instrumentation-with-call-threshold=0
    -Wno-maybe-uninitialized)
  add_link_options(-fsanitize=${SANITIZE})
endif()
include(../../cmake/cpu.cmake)

find_package(Threads REQUIRED)
add_executable(fuzz fuzz.cc ${native}/bindings/backends.cc)
target_link_libraries(fuzz PRIVATE runtime Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB cpu_runtime ${native}/runtime/cpu/*.cc)
add_library(planted MODULE planted.cc ${cpu_runtime})
make_backend(planted)
target_compile_options(planted PRIVATE ${isa_flags_baseline})
