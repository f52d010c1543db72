lockstep_library(model RECURSE LINK lockstep_backend lockstep_formats lockstep_base)
# Families register themselves, so a linker would drop them from an archive.
target_link_libraries(lockstep_model INTERFACE "$<FILTER:$<TARGET_OBJECTS:lockstep_model>,INCLUDE,/families/>")
