#pragma once

#include <map>
#include <memory>
#include <string>

#include "server/api/routes.h"

namespace lockstep {

// A tool as a client of the Responses API knows it.
struct ClientTool {
  std::string name;
  std::string space;      // its namespace, if it is in one
  bool freeform = false;  // a `custom` tool: the model sees a function with one string parameter, `input`
};

// By the name that the model sees.
using ClientTools = std::map<std::string, ClientTool>;

std::unique_ptr<ReplyWriter> make_responses_writer(const ApiCall& call, const Task& task, ClientTools tools);

}  // namespace lockstep
