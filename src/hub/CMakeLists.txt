# libcurl is loaded at run time, so only its headers are needed here.
find_package(CURL REQUIRED)
# A manylinux wheel may not need the system's OpenSSL. Its functions for single digests, unlike the EVP ones that
# replace them, link without the rest of the library.
find_library(CRYPTO_ARCHIVE libcrypto.a REQUIRED)

lockstep_library(hub LINK lockstep_base ${CRYPTO_ARCHIVE} ${CMAKE_DL_LIBS})
target_compile_definitions(lockstep_hub PRIVATE OPENSSL_API_COMPAT=10101)
target_include_directories(lockstep_hub SYSTEM PRIVATE ${CURL_INCLUDE_DIRS})
