# libcurl is loaded at run time, so only its headers are needed here.
find_package(CURL REQUIRED)

lockstep_library(hub LINK lockstep_base ${CMAKE_DL_LIBS})
# OpenSSL's functions for single digests, unlike the EVP ones that replace them, link without the rest of the library.
target_compile_definitions(lockstep_hub PRIVATE OPENSSL_API_COMPAT=10101)
target_include_directories(lockstep_hub SYSTEM PRIVATE ${CURL_INCLUDE_DIRS})
