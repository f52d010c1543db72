pkg_check_modules(XXHASH REQUIRED libxxhash)

lockstep_library(verify LINK lockstep_engine)
target_include_directories(lockstep_verify PRIVATE ${XXHASH_INCLUDE_DIRS})
