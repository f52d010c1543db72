#include "protocols/admin/routes.h"

#include <array>
#include <string>

namespace lockstep {
namespace {

constexpr ApiRoute admin(std::string_view method, std::string_view path, ApiAnswer (*answer)(const ApiCall&)) {
  return {.method = method, .path = path, .dialect = Dialect::kOpenAi, .answer = answer, .is_admin = true};
}

constexpr std::array kRoutes{
    admin("POST", "/update_weights", update_weights),
    admin("POST", "/update_weight_version", update_weight_version),
    admin("GET", "/weight_info", describe_weights),
    admin("POST", "/v1/load_lora_adapter", load_lora_adapter),
    admin("POST", "/load_lora_adapter", replace_lora_adapter),
    admin("POST", "/v1/unload_lora_adapter", unload_lora_adapter),
    admin("POST", "/unload_lora_adapter", unload_lora_adapter),
    admin("POST", "/reset_prefix_cache", reset_prefix_cache),
    admin("POST", "/pause", pause_generation),
    admin("POST", "/resume", resume_generation),
    admin("GET", "/is_paused", tell_if_paused),
    admin("POST", "/sleep", go_to_sleep),
    admin("POST", "/wake_up", wake_up),
    admin("GET", "/is_sleeping", tell_if_sleeping),
};

}  // namespace

const ApiRoute* find_admin_route(std::string_view path) {
  if (path.ends_with('/')) path.remove_suffix(1);
  for (const ApiRoute& route : kRoutes) {
    if (path == route.path) return &route;
  }
  return nullptr;
}

std::filesystem::path read_folder(const ApiCall& call, const Field& field) {
  const std::string& name = field.string();
  try {
    return call.model.weights_folder->resolve(name);
  } catch (const UsageError& error) {
    field.refuse("must lie in the server's --weights-folder: {}", error.what());
  }
}

}  // namespace lockstep
