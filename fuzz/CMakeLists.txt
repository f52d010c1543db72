# With LOCKSTEP_FUZZ a target is a libFuzzer program. Otherwise it is a test that feeds it seeded mutations.
if(LOCKSTEP_FUZZ)
  add_library(fuzz_driver OBJECT libfuzzer_driver.cc)
  target_link_options(fuzz_driver INTERFACE -fsanitize=fuzzer)
else()
  add_library(fuzz_driver OBJECT mutation_driver.cc)
endif()
target_link_libraries(fuzz_driver PUBLIC lockstep_base lockstep_formats)

# lockstep_fuzzer(NAME MUTATIONS count LINK targets...) builds NAME_fuzzer from NAME.cc. Its inputs are in seeds/NAME.
function(lockstep_fuzzer name)
  cmake_parse_arguments(arg "" "MUTATIONS" "LINK" ${ARGN})
  add_executable(${name}_fuzzer ${name}.cc)
  target_link_libraries(${name}_fuzzer PRIVATE fuzz_driver ${arg_LINK})
  if(NOT LOCKSTEP_FUZZ)
    add_test(NAME fuzz_${name} COMMAND ${name}_fuzzer ${CMAKE_CURRENT_SOURCE_DIR}/seeds/${name} ${arg_MUTATIONS})
  endif()
endfunction()

lockstep_fuzzer(gguf MUTATIONS 20000 LINK lockstep_formats)
lockstep_fuzzer(safetensors MUTATIONS 20000 LINK lockstep_formats)

lockstep_fuzzer(request MUTATIONS 3000 LINK lockstep_protocols lockstep_sampling)
target_sources(request_fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/tests/server/scripted_model.cc)
target_include_directories(request_fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(request_fuzzer PRIVATE
  LOCKSTEP_AGENT_TEMPLATE="${PROJECT_SOURCE_DIR}/tests/python/server/agent.jinja")
lockstep_fuzzer(tokenizer MUTATIONS 3000 LINK lockstep_text)
lockstep_fuzzer(jinja MUTATIONS 5000 LINK lockstep_text)
lockstep_fuzzer(grammar MUTATIONS 3000 LINK lockstep_text)
lockstep_fuzzer(tool_calls MUTATIONS 20000 LINK lockstep_text)
