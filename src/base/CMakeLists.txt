lockstep_library(base LINK fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
