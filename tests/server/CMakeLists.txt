# The server's tests are in tests/python/server, and talk to this program over HTTP.
add_executable(scripted_server scripted_server.cc scripted_model.cc)
target_include_directories(scripted_server PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(scripted_server PRIVATE lockstep_batch lockstep_server lockstep_session)
set_source_files_properties(scripted_server.cc PROPERTIES COMPILE_OPTIONS -O0)
