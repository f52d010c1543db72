lockstep_test(generate LINK lockstep_server lockstep_library)
target_sources(generate_tests PRIVATE ../server/scripted_model.cc)
