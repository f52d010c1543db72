# XGrammar's C++ core without its Python binding. ../XGrammar.cmake builds this outside the repository.
cmake_minimum_required(VERSION 3.22)
project(XGrammarCore LANGUAGES CXX)

file(GLOB conversion ${SOURCE}/cpp/*.cc ${SOURCE}/cpp/converter_ext/*.cc ${SOURCE}/cpp/support/*.cc)
set(matching compiled_grammar earley_parser fsm grammar_compiler grammar_matcher tokenizer_info
             converter_ext/minimax_m3)  # This one shares a private name with the schema converter.
list(TRANSFORM matching REPLACE ".+" "${SOURCE}/cpp/\\0.cc")
list(REMOVE_ITEM conversion ${matching})

# File by file, most of the time would go on the same headers. Only what runs for each token is optimised.
function(add_part name optimisation)
  add_library(${name} OBJECT ${${name}})
  set_target_properties(${name} PROPERTIES CXX_STANDARD 17 POSITION_INDEPENDENT_CODE ON
                                           UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${name} PRIVATE ${SOURCE}/include ${SOURCE}/cpp ${SOURCE}/3rdparty/picojson
                                             ${SOURCE}/3rdparty/dlpack/include)
  target_compile_definitions(${name} PRIVATE NDEBUG XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
  target_compile_options(${name} PRIVATE ${optimisation} -w)
endfunction()

add_part(matching -O1)
add_part(conversion -O0)
add_library(xgrammar STATIC $<TARGET_OBJECTS:matching> $<TARGET_OBJECTS:conversion>)
