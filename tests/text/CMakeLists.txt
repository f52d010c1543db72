lockstep_test(text LINK lockstep_text)
