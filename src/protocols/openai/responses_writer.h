#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "protocols/reply_writer.h"

namespace lockstep {

// A tool as a client of the Responses API knows it. The model sees each kind as a function.
struct ClientTool {
  enum class Kind : uint8_t {
    kFunction,
    kCustom,  // has one string parameter, `input`
    kSearch,  // `tool_search`, by which the client offers further tools
  };
  std::string name;
  std::string space;  // its namespace, if it is in one
  Kind kind = Kind::kFunction;
};

// By the name that the model sees.
using ClientTools = std::map<std::string, ClientTool>;

// Whether the response to this call will be kept.
bool is_stored(const ApiCall& call);

// `input` is stored with it.
std::unique_ptr<ReplyWriter> make_responses_writer(const ApiCall& call, const PreparedRequest& request,
                                                   ClientTools tools, std::string input);

}  // namespace lockstep
