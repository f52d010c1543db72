lockstep_test(model LINK lockstep_model lockstep_backend)
