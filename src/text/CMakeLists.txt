# A static archive, so that the program runs where the library is not installed.
find_library(PCRE2_ARCHIVE libpcre2-8.a REQUIRED)

lockstep_library(text RECURSE LINK lockstep_formats lockstep_base ${PCRE2_ARCHIVE})

if(NOT CMAKE_BUILD_TYPE STREQUAL Release)
  # Without it, a sanitized build takes many minutes to reach a template's limit of steps.
  file(GLOB interpreter jinja/budget.cc jinja/template.cc jinja/value.cc)
  set_source_files_properties(${interpreter} PROPERTIES COMPILE_OPTIONS -O1)
endif()
