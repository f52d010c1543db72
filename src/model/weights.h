#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "model/tensors.h"

namespace lockstep {

// Where a model's tensors come from: files of one kind, or a twin's generator.
class WeightSource {
 public:
  virtual ~WeightSource() = default;
  virtual MatrixView matrix(const TensorSpec& spec) = 0;
  // As the operations want it: norms multiply as they stand, and the decay rate is -exp(A_log).
  virtual std::vector<float> vector(const TensorSpec& spec) = 0;
  // Must be called before any matrix is read.
  virtual void prepare() {}
};

// A layer's products.
enum class Product : uint8_t {
  kMixerInput,  // for latent attention, its keys
  kQueryLow,
  kQueries,  // of latent attention
  kMixerOutput,
  kGateUp,
  kDown,
};

enum class GroupedProduct : uint8_t { kGates, kKeyAbsorption, kValueExpansion };

// Whichever of them the layer has.
struct LayerSources {
  std::map<Product, MatrixSource> products;
  std::map<GroupedProduct, GroupShape> grouped;
  std::optional<ExpertsSource> experts;
};

// A model's tensors by role.
class ModelWeights {
 public:
  ModelWeights(const ModelDescription& description, WeightSource& source);

  const std::vector<TensorSpec>& specs() const { return specs_; }
  const MatrixView& matrix(const TensorKey& key) const { return matrices_.at(key); }
  const std::vector<float>& vector(const TensorKey& key) const { return vectors_.at(key); }

  bool has_matrix(const TensorKey& key) const { return matrices_.contains(key); }
  // One after another.
  std::vector<float> vectors(std::initializer_list<Role> roles, int layer) const;

  // A layer's matrices, stacked as the back ends take them.
  LayerSources layer_sources(const LayerDescription& layer, int index) const;
  // Reads the matrices.
  std::vector<float> grouped_values(GroupedProduct product, const LayerDescription& layer, int index) const;

 private:
  MatrixSource stack(std::initializer_list<Role> roles, int layer) const;
  void add_mixer(const LayerDescription& layer, const AttentionShape& shape, int index, LayerSources& sources) const;
  void add_mixer(const LayerDescription& layer, const DeltaShape& shape, int index, LayerSources& sources) const;
  void add_mixer(const LayerDescription& layer, const LatentShape& shape, int index, LayerSources& sources) const;
  ExpertsSource experts_source(const ExpertShape& shape, int layer) const;

  Gating gating_;
  std::vector<TensorSpec> specs_;
  std::map<TensorKey, MatrixView> matrices_;
  std::map<TensorKey, std::vector<float>> vectors_;
};

// Transposes each of the consecutive [rows, cols] matrices in `values`.
std::vector<float> transpose_each(const std::vector<float>& values, int rows, int cols);

// Consecutive rows of a matrix. `first` must start a block of its scales.
MatrixView slice_rows(const MatrixView& matrix, int first, int count);

}  // namespace lockstep
