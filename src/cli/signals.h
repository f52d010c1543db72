#pragma once

namespace lockstep {

// A signal handler that ends the program as the default action would, even as PID 1, which has no default actions.
[[noreturn]] void end_by_signal(int signal);

// Makes it the handler of SIGTERM and SIGINT, unless the caller had them ignored.
void end_on_stop_signals();

}  // namespace lockstep
