lockstep_library(base LINK lockstep_fmt nlohmann_json::nlohmann_json Threads::Threads)
