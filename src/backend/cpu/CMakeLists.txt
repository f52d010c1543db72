lockstep_library(cpu RECURSE LINK lockstep_base lockstep_formats lockstep_sampling Threads::Threads)

# The kernels are optimised in every build: an inline function left out of line could reach other callers with
# instructions that their processor lacks.
set_source_files_properties(kernels/portable.cc PROPERTIES COMPILE_OPTIONS "-O2")
set_source_files_properties(kernels/avx2.cc PROPERTIES COMPILE_OPTIONS "-O2;-mavx2;-mfma;-mf16c")
# GCC 12 warns about the undefined vectors in its own AVX-512 header.
set_source_files_properties(kernels/avx512.cc PROPERTIES COMPILE_OPTIONS
  "-O2;-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vnni;-mfma;-mf16c;-Wno-uninitialized;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
# Vectorises the elementwise loops, which reorders no sum.
set_source_files_properties(attention.cc delta_rule.cc experts.cc indexer.cc latent.cc quant_packing.cc resources.cc
  rotary.cc streams.cc PROPERTIES COMPILE_OPTIONS "-O3")

if(NOT CMAKE_BUILD_TYPE STREQUAL Release)
  target_compile_options(lockstep_cpu PRIVATE -O1)  # Without it, a debug or sanitized build cannot run a real model.
endif()
