# Static archives, as in base. Those of libjpeg and libpng name `stderr` in a way that no shared library may, though
# only in error handlers that we replace. Our copies name a variable in decode.cc instead.
set(archives)
foreach(name jpeg png16 webpdemux webp z)
  find_library(${name}_ARCHIVE lib${name}.a REQUIRED)
  set(archive ${${name}_ARCHIVE})
  if(name MATCHES "jpeg|png16")
    set(archive ${CMAKE_CURRENT_BINARY_DIR}/lib${name}.a)
    execute_process(COMMAND ${CMAKE_OBJCOPY} --preserve-dates --redefine-sym stderr=lockstep_image_stderr
      ${${name}_ARCHIVE} ${archive} COMMAND_ERROR_IS_FATAL ANY)
  endif()
  list(APPEND archives ${archive})
endforeach()

lockstep_library(image LINK lockstep_base ${archives})
