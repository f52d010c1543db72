lockstep_library(engine LINK lockstep_base Threads::Threads)
