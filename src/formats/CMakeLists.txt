lockstep_library(formats LINK lockstep_base)
