# The imported target `xgrammar`. Its pinned source archive is fetched with pip and built once into the user's cache
# folder, where every checkout finds it.

if(DEFINED ENV{XDG_CACHE_HOME})
  set(user_cache $ENV{XDG_CACHE_HOME})
else()
  set(user_cache $ENV{HOME}/.cache)
endif()
set(LOCKSTEP_DEPENDENCY_CACHE ${user_cache}/lockstep/build CACHE PATH "Where dependencies built from source are kept")

function(lockstep_build_xgrammar recipe folder)
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  message(STATUS "Building XGrammar in ${folder}; this happens once and takes a few minutes")
  set(work ${folder}/work)
  file(REMOVE_RECURSE ${work} ${folder}/include)
  execute_process(COMMAND ${Python3_EXECUTABLE} -m pip download --quiet --no-deps --no-binary xgrammar --require-hashes
                          -r ${recipe}/requirements.txt -d ${work} RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "pip could not fetch XGrammar's source. Install python3-pip and check the network.")
  endif()
  file(GLOB archive ${work}/xgrammar-*.tar.gz)
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${work})
  string(REGEX REPLACE "\\.tar\\.gz$" "" source ${archive})

  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  execute_process(COMMAND ${CMAKE_COMMAND} -S ${recipe} -B ${work}/build -G ${CMAKE_GENERATOR} -DSOURCE=${source}
                          -DCMAKE_CXX_FLAGS= OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND ${CMAKE_COMMAND} --build ${work}/build --parallel ${cores} COMMAND_ERROR_IS_FATAL ANY)

  file(COPY ${source}/include/ ${source}/3rdparty/dlpack/include/ DESTINATION ${folder}/include)
  file(COPY ${source}/LICENSE ${source}/NOTICE DESTINATION ${folder})
  file(RENAME ${work}/build/libxgrammar.a ${folder}/libxgrammar.a)  # Last, since it marks the folder as complete.
  file(REMOVE_RECURSE ${work})
endfunction()

function(lockstep_import_xgrammar)
  set(recipe ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/xgrammar)
  file(SHA256 ${recipe}/requirements.txt pin)
  file(SHA256 ${recipe}/CMakeLists.txt flags)
  cmake_host_system_information(RESULT system QUERY DISTRIB_ID DISTRIB_VERSION_ID OS_PLATFORM)
  string(SHA256 key "${pin} ${flags} ${system}")
  string(SUBSTRING ${key} 0 12 key)
  set(folder ${LOCKSTEP_DEPENDENCY_CACHE}/xgrammar-${key})

  file(LOCK ${folder}.lock GUARD FUNCTION)
  if(NOT EXISTS ${folder}/libxgrammar.a)
    lockstep_build_xgrammar(${recipe} ${folder})
  endif()
  add_library(xgrammar STATIC IMPORTED GLOBAL)
  set_target_properties(xgrammar PROPERTIES IMPORTED_LOCATION ${folder}/libxgrammar.a
                                            INTERFACE_INCLUDE_DIRECTORIES ${folder}/include
                                            INTERFACE_LINK_LIBRARIES Threads::Threads)
endfunction()

lockstep_import_xgrammar()
