lockstep_test(options LINK lockstep_generate lockstep_library)

# tests/python/test_options.py holds the header, Python and the manual to what this prints.
add_executable(option_tables table/option_tables.cc)
target_link_libraries(option_tables PRIVATE lockstep_generate)
