# Beast and Asio are headers only.
find_package(Boost 1.74 CONFIG REQUIRED)
find_library(ZLIB_ARCHIVE libz.a REQUIRED)
lockstep_library(server RECURSE LINK lockstep_protocols lockstep_generate lockstep_engine lockstep_base Boost::headers
  ${ZLIB_ARCHIVE})

foreach(kind html css js)
  file(READ page/chat.${kind} page_${kind})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/chat.${kind})
endforeach()
configure_file(chat_page.cc.in chat_page.cc @ONLY)
target_sources(lockstep_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/chat_page.cc)
