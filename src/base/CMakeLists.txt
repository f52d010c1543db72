pkg_check_modules(XXHASH REQUIRED libxxhash)
# Static archives, so that the program and the wheel run where these libraries are not installed.
find_library(UTF8PROC_ARCHIVE libutf8proc.a REQUIRED)
find_library(CRYPTO_ARCHIVE libcrypto.a REQUIRED)

lockstep_library(base LINK lockstep_fmt nlohmann_json::nlohmann_json Threads::Threads ${UTF8PROC_ARCHIVE}
  ${CRYPTO_ARCHIVE})
# xxHash is used through its header alone, so the program needs no further library.
target_include_directories(lockstep_base PUBLIC ${XXHASH_INCLUDE_DIRS})
# Unlike the EVP functions that replace them, the old ones link without the rest of OpenSSL.
set_source_files_properties(sha256.cc PROPERTIES COMPILE_DEFINITIONS OPENSSL_API_COMPAT=10101)
