#include "session/adapter_registry.h"

#include <algorithm>
#include <utility>

#include "base/utf8.h"
#include "session/peft_reader.h"

namespace lockstep {
namespace {

// More adapters than this at the start take turns, unless --max-loras says otherwise.
constexpr int kMostSlotsUnasked = 16;

void check_name(const std::string& name) {
  const auto is_control = [](unsigned char byte) { return byte < ' ' || byte == 0x7F; };
  if (name.empty() || name.size() > AdapterRegistry::kMaxNameBytes || !is_valid_utf8(name) ||
      std::ranges::any_of(name, is_control)) {
    fail<UsageError>("an adapter's name must be 1 to {} bytes of text without control characters",
                     AdapterRegistry::kMaxNameBytes);
  }
}

}  // namespace

void refuse_base_name(const std::string& adapter, const std::string& base) {
  if (adapter == base) fail<UsageError>("an adapter cannot be named '{}', which is the model's own name", adapter);
}

AdapterRegistry::AdapterRegistry(const Model& model, const LoadOptions& options, const std::vector<AdapterPath>& paths)
    : options_(options) {
  options_.enable_lora |= !paths.empty();
  if (!is_enabled()) return;
  targets_ = adapter_targets(model);
  if (options.max_lora_rank == 0) options_.max_lora_rank = kMaxAdapterRank;
  for (const AdapterPath& source : paths) load(source, false);
  if (options.max_loras == 0) options_.max_loras = std::clamp<int>(paths.size(), kUsualAdapters, kMostSlotsUnasked);
  if (options.max_lora_rank > 0) return;
  options_.max_lora_rank = kUsualAdapterRank;
  for (const auto& [name, named] : adapters_) {
    options_.max_lora_rank = std::max(options_.max_lora_rank, named.adapter->rank);
  }
}

void AdapterRegistry::check_room(const std::string& name, bool may_replace) const {
  const bool is_taken = adapters_.contains(name);
  if (is_taken && !may_replace) fail<UsageError>("an adapter named '{}' is already loaded", name);
  if (!is_taken && adapters_.size() == kMaxAdapters) {
    fail<UsageError>("{} adapters are loaded, which is the limit; unload one first", kMaxAdapters);
  }
}

void AdapterRegistry::load(const AdapterPath& source, bool may_replace) {
  check_name(source.name);
  std::unique_lock lock(mutex_);
  check_room(source.name, may_replace);
  lock.unlock();

  std::shared_ptr<const Adapter> adapter;
  try {
    adapter = std::make_shared<Adapter>(read_peft_folder(source.path, targets_));
  } catch (const Error& error) {
    fail<UsageError>("cannot load the adapter '{}': {}", source.name, error.what());
  }
  if (adapter->rank > options_.max_lora_rank) {
    fail<UsageError>("the adapter '{}' has rank {}, but the limit is {}; raise --max-lora-rank (max_lora_rank)",
                     source.name, adapter->rank, options_.max_lora_rank);
  }
  lock.lock();
  check_room(source.name, may_replace);
  adapters_[source.name] = {source, std::move(adapter)};
}

bool AdapterRegistry::unload(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  const auto found = adapters_.find(name);
  if (found == adapters_.end()) return false;
  adapters_.erase(found);
  return true;
}

std::shared_ptr<const Adapter> AdapterRegistry::find(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = adapters_.find(name);
  return found == adapters_.end() ? nullptr : found->second.adapter;
}

std::vector<NamedAdapter> AdapterRegistry::list() const {
  const std::scoped_lock lock(mutex_);
  std::vector<NamedAdapter> all;
  all.reserve(adapters_.size());
  for (const auto& [name, named] : adapters_) all.push_back(named);
  return all;
}

}  // namespace lockstep
