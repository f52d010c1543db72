#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "model/description.h"
#include "model/executor.h"
#include "model/stage.h"
#include "model/weights/weights.h"

namespace lockstep {

// Recipes make a back end's weights out of a model's tensors, when they are loaded and again when they are refilled.
template <class Result>
using Recipe = std::function<Result(const ModelWeights&)>;

struct VectorRecipe {
  int64_t size = 0;
  Recipe<std::vector<float>> values;
};

struct GroupedRecipe {
  GroupShape shape;
  Recipe<std::vector<float>> values;
};

// A vector that stays on the host, because an operation takes it as an argument.
struct Arguments : Resource {
  std::vector<float> values;
};

// The last two are for a HostTable and for Arguments.
using WeightRecipe = std::variant<Recipe<MatrixSource>, Recipe<ExpertsSource>, VectorRecipe, GroupedRecipe,
                                  Recipe<std::vector<MatrixView>>, TensorKey>;

enum class RowsFor : uint8_t {
  kTokens,     // of a step
  kOutputs,    // of a tile
  kSequences,  // that may run at once
};

struct RowsSpec {
  std::string_view name;
  RowsKind kind = RowsKind::kActivation;
  int width = 0;
  RowsFor each_of = RowsFor::kTokens;
  int written_in = kNoLayer;  // for rows that later layers read: the layer that writes them

  int count(int tokens, int outputs, int sequences) const {
    if (each_of == RowsFor::kTokens) return tokens;
    return each_of == RowsFor::kOutputs ? outputs : sequences;
  }
  bool operator==(const RowsSpec&) const = default;
};

// A matrix of the trunk's layers, which LoRA adapters may update.
struct AdaptableMatrix {
  int weight = 0;  // among the blueprint's
  std::vector<TensorKey> parts;
  std::vector<int> part_rows;
  int inputs = 0;
  bool gated = false;

  AdapterShape shape(int slots, int rank) const { return {slots, rank, inputs, part_rows, gated}; }
};

// The bytes of cache that a layer reads to decode one token which sees `tokens`.
using CacheTraffic = std::function<int64_t(KvType, int64_t tokens)>;

// All that a model's sublayers have declared. Loaders, writers, the memory plan and the fingerprint work from this.
struct Blueprint {
  std::deque<TensorSpec> tensors;
  std::vector<TensorSpec> spare_tensors;  // that files may hold, and nothing reads
  std::vector<WeightRecipe> weights;
  std::vector<int> weight_layers;  // of each of those
  std::vector<AdaptableMatrix> adaptable;
  std::vector<RowsSpec> rows;
  CacheShape cache;
  std::vector<CacheTraffic> cache_traffic;
  std::map<std::vector<float>, int> constants;                   // with their places among the weights
  std::map<std::string_view, std::vector<float>> gguf_settings;  // that GGUF stores as tensors
  std::map<Place, std::map<std::string, int>> summaries;         // with the number of layers that have each
  bool hyper_connections = false;
  RoutingShape routing;
  std::set<int> bound_layers;  // each of which must be on the device of the layer before it
};

// What a back end made of a blueprint's weights and rows, in their order.
struct Loaded {
  std::vector<Resource*> weights;
  std::vector<Rows*> rows;
  Cache* cache = nullptr;
};

// What a sublayer's `build` declares things with. A model is built twice: first for its blueprint, when the weights and
// rows that it gets back are null, and again once those are loaded, for its forward code.
// Each stage of a split model builds all of it, and gets null for what lies on another device.
class Builder {
 public:
  Builder(const ModelDescription& description, const Loaded* loaded, Stage stage = {})
      : model(description), stage(stage), loaded_(loaded) {}

  // The spec may be changed until the model is built.
  TensorSpec& tensor(const TensorKind& kind, int rows, int cols = 1);
  void spare_tensor(const TensorKind& kind);

  using Tensors = std::vector<const TensorSpec*>;
  // Matrices stacked by rows, so that one GEMM serves all that share an input.
  const Matrix* matrix(const Tensors& parts, const Tensors& biases = {}, std::optional<Gating> gating = {});
  const GroupedMatrix* grouped(const GroupShape& shape, Recipe<std::vector<float>> values);
  const Experts* experts(Recipe<ExpertsSource> source);
  const Vector* vector(const Tensors& parts);
  const Vector* vector(int64_t size, Recipe<std::vector<float>> values);
  const Vector* constant(const std::vector<float>& values);
  const Arguments* arguments(const TensorSpec& spec);
  const HostTable* host_table(const TensorSpec& spec);
  Norm norm(const TensorKind& kind, int width) { return {vector({&tensor(kind, width)}), model.norm_epsilon}; }

  // Scratch that all layers share, by name and width.
  Rows* rows(const RowsSpec& spec);
  Rows* rows(std::string_view name, int width, RowsKind kind = RowsKind::kActivation) {
    return rows({name, kind, width});
  }

  // For a residual connection, whose closures are given no Pass.
  Cache* loaded_cache() const { return loaded_ == nullptr ? nullptr : loaded_->cache; }

  // Gives the layer its part of each page or slot, and returns its number among those of its kind.
  template <class Shape>
  int cache(std::vector<Shape> CacheShape::*layers, const Shape& shape, CacheTraffic traffic) {
    if (!is_here) return -1;
    blueprint.cache_traffic.push_back(std::move(traffic));
    (blueprint.cache.*layers).push_back(shape);
    return static_cast<int>((blueprint.cache.*layers).size()) - 1;
  }

  // For a layer that reads the cache of an earlier one, or rows that its branch left. Both then stay on one device.
  void reads_layer(int earlier);

  const ModelDescription& model;
  const Stage stage;
  Blueprint blueprint;
  bool is_here = true;              // what is being declared belongs to the stage
  bool in_branch = false;           // so its rows are scratch
  std::vector<Rows*> lasting_rows;  // the tokens' other rows, which pass from stage to stage
  // Of the sublayer in hand. Its entry is set once its branch is built.
  int layer = kNoLayer;
  Place place = Place::kMixer;
  Rows* residual = nullptr;
  Entry entry;
  // What a layer leaves for later ones.
  std::map<int, AttentionWeights> shared_keys;  // by layer
  Norm layer_input_norm;

 private:
  template <class Made>
  const Made* weight(int index) const;
  template <class Made, class Kind>
  const Made* add(Kind recipe);

  const Loaded* loaded_;
};

// A recipe for the tensors' values one after another.
Recipe<std::vector<float>> values_of(const Builder::Tensors& parts);

}  // namespace lockstep
