lockstep_library(backend LINK lockstep_base)

foreach(part sampling reference cpu)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${part}/CMakeLists.txt)
    add_subdirectory(${part})
    target_link_libraries(lockstep_backend PUBLIC lockstep_${part})
  endif()
endforeach()

if(LOCKSTEP_CUDA AND EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/cuda/CMakeLists.txt)
  add_subdirectory(cuda)
  target_link_libraries(lockstep_backend PUBLIC lockstep_cuda)
  target_compile_definitions(lockstep_backend PRIVATE LOCKSTEP_WITH_CUDA)
endif()
