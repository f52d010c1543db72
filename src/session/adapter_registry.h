#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "model/adapters/targets.h"
#include "model/memory_plan.h"

namespace lockstep {

struct AdapterPath {
  std::string name;
  std::string path;  // a PEFT folder
};

struct NamedAdapter : AdapterPath {
  std::shared_ptr<const Adapter> adapter;
};

// A request could never reach an adapter that has the name of its base model. Throws UsageError.
void refuse_base_name(const std::string& adapter, const std::string& base);

// The LoRA adapters that requests may name, in host memory. Any thread may call any method. A request keeps the adapter
// that it was given, so replacing or unloading one never disturbs a reply.
class AdapterRegistry {
 public:
  static constexpr size_t kMaxAdapters = 4096;
  static constexpr size_t kMaxNameBytes = 256;

  // Reads the adapters to start with. Any at all turn `enable_lora` on, and raise the limits that were left at 0.
  AdapterRegistry(const Model& model, const LoadOptions& options, const std::vector<AdapterPath>& paths);

  // The options with which the model must be loaded.
  const LoadOptions& load_options() const { return options_; }
  bool is_enabled() const { return options_.enable_lora; }

  // Only if it is enabled. Throws a UsageError that names the cause, and then changes nothing.
  void load(const AdapterPath& source, bool may_replace);
  // False if there is no such adapter.
  bool unload(std::string_view name);
  // Null if there is none.
  std::shared_ptr<const Adapter> find(std::string_view name) const;
  std::vector<NamedAdapter> list() const;

 private:
  void check_room(const std::string& name, bool may_replace) const;

  LoadOptions options_;
  std::vector<AdapterTarget> targets_;
  mutable std::mutex mutex_;
  std::map<std::string, NamedAdapter, std::less<>> adapters_;
};

}  // namespace lockstep
