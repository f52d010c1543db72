#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

class ModelWeights;

// GGUF orders and splits some tensors otherwise than safetensors do. Matrices are used in their file's order.
enum class Layout : uint8_t { kSafetensors, kGguf };

// What quantisers, twins and the scan for NaNs need to know about a tensor.
enum class Use : uint8_t {
  // Matrices, which stay where they are stored.
  kProjection,
  kValues,  // gives attention's or the delta rule's values
  kOutput,  // a mixer's last, which writes to the residual
  kDown,    // an MLP's last, which does too
  kRouter,
  kGate,     // a few rows that set a recurrent state's decay or write strength
  kGrouped,  // part of a block-diagonal GEMM
  kSmall,    // any other that released FP8 checkpoints leave in BF16
  kEmbedding,
  kHead,
  kTable,  // of which the host reads a few rows for each token; no back end holds it
  // Vectors, which are small and are read as FP32.
  kNorm,
  kConvolution,
  kVector,
};

// How safetensors hold a vector whose operation wants the value v.
enum class SavedAs : uint8_t {
  kPlain,
  kLessOne,        // v - 1
  kLogOfNegative,  // log(-v)
};

// A twin draws a vector's values uniformly from this.
struct TwinRange {
  float low = 0;
  float high = 0;
};
constexpr TwinRange around(float middle) { return {0.75F * middle, 1.25F * middle}; }
inline constexpr TwinRange kTwinBias{-0.25F, 0.25F};

// A sublayer names each of its tensors with one of these.
struct TensorKind {
  std::string_view name;         // identifies it within a layer, and is its usual name in GGUF
  std::string_view safetensors;  // its usual name there; {} stands for the expert or shard
  Use use = Use::kProjection;
  int twin_seed = 0;  // any number that no other tensor of the layer has
  TwinRange twin_range = around(1);
};

inline constexpr int kNoLayer = -1;

struct TensorKey {
  std::string_view name;
  int layer = kNoLayer;

  auto operator<=>(const TensorKey&) const = default;
};

// Some GGUF files stack the tensor with others, and then it starts at `first_row` of `rows`.
struct GgufStack {
  std::string_view name;
  int first_row = 0;
  int rows = 0;
};

struct RowRun {
  int first = 0;
  int count = 0;
};

// How safetensors order one tensor that holds a projection, or its bias, for all of a layer's experts.
struct FusedExperts {
  std::optional<int> alternate;  // gate and up take turns, and this one is 0 or 1; otherwise all of gate comes first
  bool transposed = false;       // plain floats are [experts, inputs, outputs]
};

// One tensor of a model, and all that sets it apart in files of either layout. A layer's routed experts are one spec.
struct TensorSpec : TensorKind {
  int layer = kNoLayer;
  int rows = 0;
  int cols = 1;
  int groups = 1;  // files give the shape as [groups, rows / groups, cols]
  int experts = 0;
  int active_experts = 0;
  int shards = 0;       // a folder holds so many tensors of this shape, and GGUF all their rows in one
  float twin_gain = 1;  // the standard deviation of a twin's outputs, for inputs of deviation 1
  // The stored rows in the order in which their operation wants them. Empty where that is the stored one.
  std::vector<RowRun> row_runs;

  std::string prefix;                  // of the safetensors names, unless they start with a slash
  std::string_view other_safetensors;  // a second spelling
  std::string_view expert_scales;      // a vector that the folder may hold, with a factor for each expert
  FusedExperts fused;
  SavedAs saved_as = SavedAs::kPlain;
  std::vector<int64_t> safetensors_shape;  // with the dimensions of 1 that other programs insist on

  std::string_view gguf;
  std::vector<int64_t> gguf_shape;
  GgufStack gguf_stack;
  // For each GGUF row or column, the safetensors one that it holds. Empty where they agree.
  std::vector<int> gguf_rows;
  std::vector<int> gguf_cols;

  // For a matrix that the other layout lacks: the one there that it is made from, and how.
  std::string_view derived_from;
  std::function<std::vector<float>(const ModelWeights&)> derive;

  TensorKey key() const { return {name, layer}; }
  bool is_matrix() const { return use < Use::kNorm; }
  int copies() const { return std::max({experts, shards, 1}); }
  int64_t values() const { return int64_t{rows} * cols * copies(); }
  // As a text-only save spells `within`, which is one of this spec's safetensors names.
  std::string in_folder(std::string_view within, int expert = 0) const;
};

// "blk.LAYER.NAME", or the name alone outside the layers or if it starts with a slash.
std::string in_gguf(std::string_view name, int layer);

}  // namespace lockstep
