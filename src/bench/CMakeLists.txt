lockstep_library(bench LINK lockstep_session)
