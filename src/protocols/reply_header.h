#pragma once

#include <cstdint>
#include <string>

#include "protocols/json_writer.h"
#include "protocols/routes.h"

namespace lockstep {

// What every API's response says about where it came from.
struct ReplyHeader {
  ReplyHeader(const ApiCall& call, const Task& task)
      : id(call.stamp.id),
        created(call.stamp.created),
        model(call.model.name),
        fingerprint(call.model.fingerprint),
        seed(task.requests.front().seed) {}

  // With these three, the same request gives the same reply.
  void write_origin(JsonWriter& json) const {
    json.field("model", model).field("system_fingerprint", fingerprint).field("seed", seed);
  }

  std::string call_id(std::string_view prefix, int choice, const ReplyPart& call) const {
    return fmt::format("{}_{}_{}_{}", prefix, id, choice, call.call_index);
  }

  std::string id;
  int64_t created;
  std::string model;
  std::string fingerprint;
  uint64_t seed;
};

}  // namespace lockstep
