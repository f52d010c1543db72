lockstep_library(engine LINK lockstep_model lockstep_backend lockstep_base Threads::Threads)
