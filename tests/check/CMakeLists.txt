lockstep_test(check LINK lockstep_check)
set_source_files_properties(chunked_delta_test.cc PROPERTIES COMPILE_OPTIONS -O3)  # It does its own arithmetic.
