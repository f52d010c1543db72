pkg_check_modules(XXHASH REQUIRED libxxhash)

lockstep_library(base LINK lockstep_fmt nlohmann_json::nlohmann_json Threads::Threads)
# xxHash is used through its header alone, so the program needs no further library.
target_include_directories(lockstep_base PUBLIC ${XXHASH_INCLUDE_DIRS})
