lockstep_test(backend LINK lockstep_check lockstep_model)
