lockstep_library(model RECURSE LINK lockstep_base lockstep_formats)
