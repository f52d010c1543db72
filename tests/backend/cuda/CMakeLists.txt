lockstep_test(cuda_plan LINK lockstep_cuda)
