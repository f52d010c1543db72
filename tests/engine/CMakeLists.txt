lockstep_test(engine LINK lockstep_verify lockstep_session lockstep_sampling)
target_sources(engine_tests PRIVATE ../model/fixtures.cc)
# The property tests spend their time here.
set_source_files_properties(fake_model.cc PROPERTIES COMPILE_OPTIONS -O2)
