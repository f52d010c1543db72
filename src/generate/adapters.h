// How requests choose among a served model's LoRA adapters.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "generate/served_model.h"
#include "session/adapter_registry.h"

namespace lockstep {

class UnknownModel : public UsageError {
 public:
  using UsageError::UsageError;
};

// Null unless the model has room for adapters.
AdapterRegistry* adapters_of(const ServedModel& model);
std::vector<NamedAdapter> loaded_adapters(const ServedModel& model);

// The adapter that a request's `model` names, or null for the base model, which an empty name means too. Without room
// for adapters any name does. With it, a mistyped name would get the wrong weights, so it throws UnknownModel.
std::shared_ptr<const Adapter> choose_adapter(const ServedModel& model, std::string_view name);

// Throws UsageError.
void load_adapter(const ServedModel& model, const AdapterPath& source, bool may_replace);
// Throws UnknownModel.
void unload_adapter(const ServedModel& model, std::string_view name);

// Of the replies that an adapter gives over weights with that fingerprint. Null leaves it as it is.
std::string fingerprint_with(const std::string& base, const std::shared_ptr<const Adapter>& adapter);

}  // namespace lockstep
