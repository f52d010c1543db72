lockstep_test(check LINK lockstep_check)
