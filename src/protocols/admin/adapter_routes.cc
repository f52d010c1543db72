// Loading and unloading LoRA adapters. Replies that are under way keep the adapter that they began with.
#include "generate/adapters.h"
#include "protocols/admin/routes.h"
#include "protocols/json_writer.h"

namespace lockstep {
namespace {

ApiAnswer load(const ApiCall& call, bool replaces_unasked) {
  const std::string& name = call.body["lora_name"].string();
  const bool may_replace = call.body["load_inplace"].boolean_or(replaces_unasked);
  load_adapter(call.model, {name, read_folder(call, call.body["lora_path"])}, may_replace);
  return JsonWriter().object().field("success", true).field("lora_name", name).finish();
}

}  // namespace

ApiAnswer load_lora_adapter(const ApiCall& call) { return load(call, false); }
ApiAnswer replace_lora_adapter(const ApiCall& call) { return load(call, true); }

ApiAnswer unload_lora_adapter(const ApiCall& call) {
  const std::string& name = call.body["lora_name"].string();
  unload_adapter(call.model, name);
  return JsonWriter().object().field("success", true).field("lora_name", name).finish();
}

}  // namespace lockstep
