lockstep_library(reference LINK lockstep_sampling lockstep_backend_common lockstep_backend lockstep_base)
# Vectorises the plain loops without reordering any sum.
target_compile_options(lockstep_reference PRIVATE -O3)
