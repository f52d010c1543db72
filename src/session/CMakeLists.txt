lockstep_library(session LINK lockstep_engine lockstep_model lockstep_backend lockstep_hub
                              $<TARGET_NAME_IF_EXISTS:lockstep_text>)
