cmake_minimum_required(VERSION 3.22)
project(Lockstep VERSION 0.1.0 LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/DetectCuda.cmake)
option(LOCKSTEP_CUDA "Build the CUDA back end" ${cuda_found})
option(LOCKSTEP_TESTS "Build the tests" ON)

include(cmake/Targets.cmake)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
include(cmake/Fmt.cmake)

lockstep_add_subdirectories(src)
if(LOCKSTEP_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  lockstep_add_subdirectories(tests)
endif()
