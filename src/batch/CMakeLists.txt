pkg_check_modules(XXHASH REQUIRED libxxhash)

lockstep_library(batch LINK lockstep_server)
target_include_directories(lockstep_batch PRIVATE ${XXHASH_INCLUDE_DIRS})
