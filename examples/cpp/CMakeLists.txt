# Builds against an installed Lockstep: cmake -S . -B build -DCMAKE_PREFIX_PATH=/where/it/is
cmake_minimum_required(VERSION 3.22)
project(LockstepExample LANGUAGES CXX)

find_package(Lockstep 0.1 REQUIRED)
add_executable(chat chat.cc)
target_compile_features(chat PRIVATE cxx_std_17)
target_link_libraries(chat PRIVATE Lockstep::lockstep)
