lockstep_library(reference LINK lockstep_base lockstep_formats lockstep_sampling)
# Vectorises the plain loops without reordering any sum.
target_compile_options(lockstep_reference PRIVATE -O3)
