#include "generate/adapters.h"

#include "session/fingerprint.h"

namespace lockstep {

AdapterRegistry* adapters_of(const ServedModel& model) {
  return model.session != nullptr && model.session->adapters().is_enabled() ? &model.session->adapters() : nullptr;
}

std::vector<NamedAdapter> loaded_adapters(const ServedModel& model) {
  const AdapterRegistry* adapters = adapters_of(model);
  return adapters != nullptr ? adapters->list() : std::vector<NamedAdapter>();
}

std::shared_ptr<const Adapter> choose_adapter(const ServedModel& model, std::string_view name) {
  const AdapterRegistry* adapters = adapters_of(model);
  if (adapters == nullptr || name.empty() || name == model.name) return nullptr;
  std::shared_ptr<const Adapter> adapter = adapters->find(name);
  if (!adapter) {
    fail<UnknownModel>("The model `{:.256}` does not exist: it is neither {} nor a loaded adapter.", name, model.name);
  }
  return adapter;
}

void load_adapter(const ServedModel& model, const AdapterPath& source, bool may_replace) {
  AdapterRegistry* adapters = adapters_of(model);
  if (adapters == nullptr) fail<UsageError>("the model was loaded without room for adapters; set enable_lora");
  refuse_base_name(source.name, model.name);
  adapters->load(source, may_replace);
}

void unload_adapter(const ServedModel& model, std::string_view name) {
  AdapterRegistry* adapters = adapters_of(model);
  if (adapters == nullptr || !adapters->unload(name)) fail<UnknownModel>("no adapter named '{:.256}' is loaded", name);
}

std::string fingerprint_with(const std::string& base, const std::shared_ptr<const Adapter>& adapter) {
  return adapter ? fingerprint(base, *adapter) : base;
}

}  // namespace lockstep
