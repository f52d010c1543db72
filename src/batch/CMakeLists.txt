lockstep_library(batch LINK lockstep_protocols)
