pkg_check_modules(XXHASH REQUIRED libxxhash)
# A static archive, so that the program runs where the library is not installed.
find_library(UTF8PROC_ARCHIVE libutf8proc.a REQUIRED)

lockstep_library(base LINK lockstep_fmt nlohmann_json::nlohmann_json Threads::Threads ${UTF8PROC_ARCHIVE})
# xxHash is used through its header alone, so the program needs no further library.
target_include_directories(lockstep_base PUBLIC ${XXHASH_INCLUDE_DIRS})
