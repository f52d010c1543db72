# libcurl is loaded at run time, so only its headers are needed here.
find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

lockstep_library(hub LINK lockstep_base OpenSSL::Crypto ${CMAKE_DL_LIBS})
target_include_directories(lockstep_hub SYSTEM PRIVATE ${CURL_INCLUDE_DIRS})
