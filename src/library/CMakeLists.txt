# liblockstep.so: the whole engine behind the interfaces in include/lockstep.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(lockstep_library SHARED ${sources})
target_include_directories(lockstep_library PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(lockstep_library PRIVATE lockstep_protocols lockstep_generate lockstep_model lockstep_base)
target_link_options(lockstep_library PRIVATE -Wl,--no-undefined,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_source_files_properties(llm.cc PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")
set_target_properties(lockstep_library PROPERTIES
  OUTPUT_NAME lockstep
  EXPORT_NAME lockstep
  SOVERSION ${PROJECT_VERSION_MAJOR}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
