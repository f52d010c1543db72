// Pausing, sleeping and emptying the prefix cache, as vLLM spells them.
#include <optional>
#include <string>
#include <vector>

#include "base/strings.h"
#include "protocols/admin/routes.h"
#include "protocols/json_writer.h"

namespace lockstep {
namespace {

// Each value that the URL gives the parameter, and then each in the body: some trainers send them there.
std::vector<std::string> parameters(const ApiCall& call, std::string_view name) {
  std::vector<std::string> values;
  for (const std::string_view pair : split(call.metadata.query, '&')) {
    if (pair.starts_with(name) && pair.substr(name.size()).starts_with('=')) {
      values.emplace_back(pair.substr(name.size() + 1));
    }
  }
  const Field field = call.body[name];
  if (!field) return values;
  for (const Field& item : field.is_array() ? field.items() : std::vector{field}) {
    values.push_back(item.is_string() ? item.string() : item.dump());
  }
  return values;
}

std::string parameter(const ApiCall& call, std::string_view name, std::string_view fallback) {
  const std::vector<std::string> values = parameters(call, name);
  return values.empty() ? std::string(fallback) : to_lower(values.back());
}

std::string status(std::string_view word) { return JsonWriter().object().field("status", word).finish(); }

}  // namespace

ApiAnswer reset_prefix_cache(const ApiCall& call) {
  call.model.engine.change_weights([] {});
  return JsonWriter().object().field("success", true).finish();
}

ApiAnswer pause_generation(const ApiCall& call) {
  const std::string clears = parameter(call, "clear_cache", "true");
  if (!is_listed(clears, "true false 1 0")) fail<UsageError>("clear_cache must be true or false");
  call.model.engine.pause(pause_mode(parameter(call, "mode", "abort")));
  if (is_listed(clears, "true 1")) reset_prefix_cache(call);
  return status("paused");
}

ApiAnswer resume_generation(const ApiCall& call) {
  call.model.engine.resume();
  return status("resumed");
}

ApiAnswer tell_if_paused(const ApiCall& call) {
  return JsonWriter().object().field("is_paused", call.model.engine.is_paused()).finish();
}

ApiAnswer go_to_sleep(const ApiCall& call) {
  const std::optional<int> level = whole_number(parameter(call, "level", "1"));
  if (!level) fail<UsageError>("level must be 0, 1 or 2");
  call.model.session->weights().sleep(*level, pause_mode(parameter(call, "mode", "abort")));
  return JsonWriter().object().field("status", "sleeping").field("level", *level).finish();
}

ApiAnswer wake_up(const ApiCall& call) {
  return status(call.model.session->weights().wake(parameters(call, "tags")) ? "awake" : "sleeping");
}

ApiAnswer tell_if_sleeping(const ApiCall& call) {
  return JsonWriter().object().field("is_sleeping", call.model.session->weights().is_asleep()).finish();
}

}  // namespace lockstep
