#include "model/adapters/targets.h"

#include <cmath>
#include <random>
#include <set>
#include <utility>

#include "base/hasher.h"
#include "base/parallel.h"
#include "model/programs.h"

namespace lockstep {
namespace {

// Of mean 0 and that standard deviation.
std::vector<float> uniform_values(std::mt19937_64& bits, int64_t count, double deviation) {
  const auto factor = static_cast<float>(deviation * std::sqrt(3.0) * 0x1p-63);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(static_cast<int64_t>(bits())) * factor;
  return values;
}

}  // namespace

std::vector<AdapterTarget> adapter_targets(const Model& model) {
  std::set<TensorKey> adaptable;
  for (const AdaptableMatrix& matrix : make_blueprint(model.description, false).adaptable) {
    adaptable.insert(matrix.parts.begin(), matrix.parts.end());
  }
  const bool is_gguf = model.description.layout == Layout::kGguf;
  std::vector<AdapterTarget> targets;
  for (const TensorSpec& spec : model.weights->specs()) {
    if (!spec.is_matrix() || spec.experts > 0) continue;
    AdapterTarget& target = targets.emplace_back(AdapterTarget{
        .key = spec.key(), .rows = spec.rows, .cols = spec.cols, .is_adaptable = adaptable.contains(spec.key())});
    for (const std::string_view name : {spec.safetensors, spec.other_safetensors}) {
      if (name.ends_with(".weight")) target.modules.push_back(spec.in_folder(name.substr(0, name.rfind('.'))));
    }
    if (is_gguf) target.row_order = spec.gguf_rows;
    if (is_gguf) target.column_order = spec.gguf_cols;
    for (const auto [first, count] : spec.row_runs) {
      for (int row = first; row < first + count; ++row) target.row_order.push_back(row);
    }
  }
  return targets;
}

std::shared_ptr<const Adapter> random_adapter(const Model& model, int rank, uint64_t seed) {
  std::vector<AdapterTarget> targets = adapter_targets(model);
  std::erase_if(targets, [](const AdapterTarget& target) { return !target.is_adaptable; });
  std::map<TensorKey, Adapter::Update> updates;
  for (const AdapterTarget& target : targets) updates[target.key];
  parallel_for(std::ssize(targets), [&](int64_t index) {
    const AdapterTarget& target = targets[index];
    std::mt19937_64 bits(Hasher().add(seed, index).value());
    updates.at(target.key) = {rank, 0.25F,
                              uniform_values(bits, int64_t{rank} * target.cols, 1 / std::sqrt(target.cols)),
                              uniform_values(bits, int64_t{rank} * target.rows, 1 / std::sqrt(rank))};
  });
  return std::make_shared<Adapter>(std::move(updates));
}

}  // namespace lockstep
