lockstep_library(engine LINK lockstep_model lockstep_base Threads::Threads)
