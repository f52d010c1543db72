lockstep_test(backend LINK lockstep_check lockstep_model)

if(LOCKSTEP_CUDA)
  add_subdirectory(cuda)
endif()
