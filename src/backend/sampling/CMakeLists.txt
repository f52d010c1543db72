lockstep_library(sampling LINK lockstep_backend lockstep_base)
# Lets the compiler vectorise loops with comparisons. Neither flag changes a result.
target_compile_options(lockstep_sampling PRIVATE -O3 -fno-trapping-math)
