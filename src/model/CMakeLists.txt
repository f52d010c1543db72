pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

lockstep_library(model RECURSE LINK lockstep_base lockstep_formats)
# xxHash is used through its header alone, so the program needs no further library.
target_include_directories(lockstep_model PRIVATE ${XXHASH_INCLUDE_DIRS})
