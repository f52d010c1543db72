find_package(CLI11 2.1 REQUIRED)

# Commands register themselves, so their files belong to the program and not to a library, which would drop them.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(lockstep ${sources})
target_link_libraries(lockstep PRIVATE lockstep_server lockstep_batch lockstep_generate lockstep_bench lockstep_session
  lockstep_verify lockstep_check lockstep_engine lockstep_model lockstep_backend_factory lockstep_text lockstep_hub
  lockstep_formats lockstep_base CLI11::CLI11)
# CLI11 compiles slowly when optimised. But the whole program gets this file's copy of std::string's functions, so -O0
# would slow all work on text.
set_source_files_properties(flags.cc PROPERTIES COMPILE_OPTIONS -O1)
set_source_files_properties(main.cc report.cc PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")

foreach(name Qwen3-0.6B Qwen3-8B Qwen3.5-9B Qwen3.5-35B-A3B)
  set(config ${PROJECT_SOURCE_DIR}/bench/configs/${name}.json)
  file(READ ${config} text)
  string(APPEND report_configs "{\"${name}\", R\"json(${text})json\"},")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${config})
endforeach()
configure_file(report_configs.cc.in report_configs.cc @ONLY)
target_sources(lockstep PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/report_configs.cc)
