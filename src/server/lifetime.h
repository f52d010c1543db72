#pragma once

#include <chrono>

#include "server/server.h"

namespace lockstep {

// Serves the model, prints the URL, and stops the server after SIGTERM or SIGINT, once replies have ended or had
// `drain` to do so. If the device is lost it stops the server and throws, since only a new process can use it again.
void serve_until_stopped(Server& server, const ServedModel& model, std::chrono::seconds drain);

}  // namespace lockstep
