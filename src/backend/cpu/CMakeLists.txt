lockstep_library(cpu RECURSE LINK lockstep_sampling lockstep_backend_common lockstep_backend lockstep_formats
  lockstep_base Threads::Threads)

# The kernels are optimised in every build: an inline function left out of line could reach other callers with
# instructions that their processor lacks.
set_source_files_properties(simd/portable.cc PROPERTIES COMPILE_OPTIONS "-O2")
set_source_files_properties(simd/avx2.cc PROPERTIES COMPILE_OPTIONS "-O2;-mavx2;-mfma;-mf16c")
# GCC 12 warns about the undefined vectors in its own AVX-512 header.
set_source_files_properties(simd/avx512.cc PROPERTIES COMPILE_OPTIONS
  "-O2;-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vnni;-mfma;-mf16c;-Wno-uninitialized;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
# Vectorises the elementwise loops, which reorders no sum.
set_source_files_properties(attention/attention.cc attention/rope.cc delta/delta_rule.cc gemm/quant_packing.cc
  mla/indexer.cc mla/mla.cc moe/moe.cc residual/hyper_connections.cc runtime/resources.cc vision/patch_attention.cc
  vision/vision.cc
  PROPERTIES COMPILE_OPTIONS "-O3")

if(NOT CMAKE_BUILD_TYPE STREQUAL Release)
  target_compile_options(lockstep_cpu PRIVATE -O1)  # Without it, a debug or sanitized build cannot run a real model.
endif()
