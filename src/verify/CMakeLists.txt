lockstep_library(verify LINK lockstep_engine)
