# One library for each instruction set, from the same sources.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(default_isas baseline avx2 avx512)
else()
  set(default_isas neon)
endif()
set(JAGGED_OPS_CPU_ISAS "${default_isas}" CACHE STRING "Instruction sets to build CPU kernels for")

set(isa_flags_baseline -DJO_VECTOR_BYTES=16)
set(isa_flags_neon -DJO_VECTOR_BYTES=16)
set(avx2 -mavx2 -mfma -mf16c -mbmi2)
set(isa_flags_avx2 -DJO_VECTOR_BYTES=32 ${avx2})
set(isa_flags_avx512 -DJO_VECTOR_BYTES=64 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)

file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS ${native}/runtime/cpu/*.cc ${native}/kernels/*_cpu.cc)

foreach(isa IN LISTS JAGGED_OPS_CPU_ISAS)
  if(NOT DEFINED isa_flags_${isa})
    message(FATAL_ERROR "JAGGED_OPS_CPU_ISAS: unknown instruction set ${isa}")
  endif()
  add_library(jagged_cpu_${isa} MODULE ${cpu_sources})
  make_backend(jagged_cpu_${isa})
  # Integer sums wrap. -O3 would double the build time, so only its vectoriser is asked for.
  target_compile_options(jagged_cpu_${isa} PRIVATE ${isa_flags_${isa}} -fwrapv -fno-math-errno
    -ftree-vectorize $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=cheap>)
  target_precompile_headers(jagged_cpu_${isa} PRIVATE ${native}/runtime/cpu/kernel.h)
  install(TARGETS jagged_cpu_${isa} DESTINATION xla_ffi)
endforeach()
