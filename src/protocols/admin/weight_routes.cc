// Replacing and naming the weights.
#include <optional>
#include <string>

#include "protocols/admin/routes.h"
#include "protocols/json_writer.h"

namespace lockstep {
namespace {

std::string describe(const WeightsVersion& weights) {
  JsonWriter json;
  json.object().field("success", true).field("weight_version", weights.name);
  return json.field("system_fingerprint", weights.fingerprint).finish();
}

// Trainers often count versions with a number.
std::string read_version(const Field& field) {
  return field && !field.is_string() ? std::to_string(field.integer_or(0, 0)) : field.string();
}

}  // namespace

ApiAnswer update_weights(const ApiCall& call) {
  if (const Field transfer = call.body["update_info"]) {
    transfer.refuse("is for NCCL and CUDA IPC, which are not supported; save a folder and send its weight_dir");
  }
  std::optional<std::string> version;
  if (const Field field = call.body["weight_version"]) version = read_version(field);
  return describe(call.model.session->weights().update(read_folder(call, call.body["weight_dir"]).string(), version));
}

ApiAnswer update_weight_version(const ApiCall& call) {
  call.model.session->weights().rename(read_version(call.body["new_version"]));
  return describe_weights(call);
}

ApiAnswer describe_weights(const ApiCall& call) { return describe(call.model.engine.weights()); }

}  // namespace lockstep
