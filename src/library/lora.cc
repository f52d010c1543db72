// LoRA adapters in the C++ and C interfaces.
#include "generate/adapters.h"
#include "library/c_interface.h"
#include "library/state.h"

namespace lockstep {

std::shared_ptr<const Adapter> find_lora(const Llm::State& llm, const std::string& name) {
  if (name.empty()) return nullptr;
  const AdapterRegistry* adapters = adapters_of(llm.served);
  std::shared_ptr<const Adapter> adapter = adapters != nullptr ? adapters->find(name) : nullptr;
  if (!adapter) fail<std::invalid_argument>("no adapter named '{}' is loaded", name);
  return adapter;
}

void Llm::load_lora(const std::string& name, const std::string& folder, bool replace) const {
  with_public_errors([&] { load_adapter(state_->served, {name, folder}, replace); });
}

void Llm::unload_lora(const std::string& name) const {
  with_public_errors([&] { unload_adapter(state_->served, name); });
}

std::string Llm::fingerprint(const std::string& lora) const {
  return fingerprint_with(fingerprint(), find_lora(*state_, lora));
}

}  // namespace lockstep

using lockstep::guarded;

lockstep_status lockstep_load_lora(const lockstep_llm* llm, const char* name, const char* folder, int replace) {
  return guarded({llm, name, folder}, [&] {
    llm->llm.load_lora(name, folder, replace != 0);
    return LOCKSTEP_OK;
  });
}

lockstep_status lockstep_unload_lora(const lockstep_llm* llm, const char* name) {
  return guarded({llm, name}, [&] {
    llm->llm.unload_lora(name);
    return LOCKSTEP_OK;
  });
}

lockstep_status lockstep_lora_fingerprint(const lockstep_llm* llm, const char* name, char** text) {
  return guarded({llm, name, text}, [&] {
    *text = lockstep::copy_for_c(llm->llm.fingerprint(name));
    return LOCKSTEP_OK;
  });
}
