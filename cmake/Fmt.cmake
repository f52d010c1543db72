# The target `lockstep_fmt`. Debian 12 and Ubuntu 24.04 ship fmt 9 as a shared library only, and its header-only mode
# adds seconds to every file. So its compiled part is built here once, and the program needs no libfmt to start.

find_package(fmt 9 REQUIRED)
if(fmt_VERSION VERSION_LESS 10)
  add_library(lockstep_fmt STATIC ${CMAKE_CURRENT_LIST_DIR}/fmt_runtime.cc)
  target_include_directories(lockstep_fmt SYSTEM PUBLIC $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_definitions(lockstep_fmt PUBLIC $<TARGET_PROPERTY:fmt::fmt,INTERFACE_COMPILE_DEFINITIONS>)
else()
  add_library(lockstep_fmt INTERFACE)
  target_link_libraries(lockstep_fmt INTERFACE fmt::fmt)
endif()
