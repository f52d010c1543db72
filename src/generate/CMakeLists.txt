lockstep_library(generate LINK lockstep_session lockstep_protocols)
target_include_directories(lockstep_generate PUBLIC ${PROJECT_SOURCE_DIR}/include)  # the option table names LlmOptions
