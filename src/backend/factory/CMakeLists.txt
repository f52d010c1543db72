lockstep_library(backend_factory LINK lockstep_cpu lockstep_reference lockstep_backend lockstep_base)

if(LOCKSTEP_CUDA)
  target_link_libraries(lockstep_backend_factory PUBLIC lockstep_cuda)
  target_compile_definitions(lockstep_backend_factory PRIVATE LOCKSTEP_WITH_CUDA)
endif()
