# For Asio's thread pool, which is headers only.
find_package(Boost 1.74 CONFIG REQUIRED)
lockstep_library(generate LINK lockstep_session lockstep_engine lockstep_model lockstep_text lockstep_image
  lockstep_hub lockstep_base Boost::headers)
target_include_directories(lockstep_generate PUBLIC ${PROJECT_SOURCE_DIR}/include)  # the option table names LlmOptions
