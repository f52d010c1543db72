lockstep_test(formats LINK lockstep_formats)

# For tests/python/test_formats.py, which compares our readers with other people's writers.
add_executable(dequantize_file dequantize/dequantize_file.cc)
target_link_libraries(dequantize_file PRIVATE lockstep_formats)
