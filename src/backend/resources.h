// What a back end holds for a model, and the descriptions that it is made from.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backend/shapes.h"
#include "formats/matrix_view.h"

namespace lockstep {

// Memory in a back end's own layout. It may be passed only to the back end that made it, and must not outlive it.
class Resource {
 public:
  Resource() = default;
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
  virtual ~Resource() = default;
};

// Room for the LoRA adapters of one matrix. It changes no bit.
struct AdapterShape {
  int slots = 0;  // numbered from 1
  int rank = 0;   // the largest
  int inputs = 0;
  std::vector<int> part_rows;  // of the matrix's parts
  bool gated = false;
};

// What one adapter does to one part of a matrix: the part's outputs gain scale * (in * a^T) * b^T.
struct LowRankUpdate {
  int rank = 0;  // 0 leaves the part alone
  float scale = 1;
  std::span<const float> a;  // [rank, inputs]
  std::span<const float> b;  // [rows, rank]
};

// Each slot holds an update for every part of a matrix. A slot that was never filled changes nothing.
class Adapters : public Resource {
 public:
  explicit Adapters(AdapterShape shape) : shape(std::move(shape)) {}
  const AdapterShape shape;
};

class Matrix : public Resource {
 public:
  const Adapters* adapters = nullptr;  // its owner sets this before the first step that uses the matrix
};

class GroupedMatrix : public Resource {};
class Vector : public Resource {};
class Experts : public Resource {};

// A table that stays where it is stored, in shards of one shape. Its owner makes it, and no back end.
struct HostTable : Resource {
  std::vector<MatrixView> shards;
};

class Cache : public Resource {
 public:
  // Copies take effect after the steps launched so far and before later ones.
  virtual void copy_page(int from, int to) = 0;
  virtual void copy_slot(int from, int to) = 0;

  // Names how the bytes below are arranged, and changes whenever that does. Empty if they cannot be read.
  virtual std::string layout() const { return {}; }
  // A whole page or slot, in the same order as copies. The span is not needed afterwards.
  virtual void read(CacheUnit /*unit*/, int /*index*/, std::span<uint8_t> /*to*/) {}
  virtual void write(CacheUnit /*unit*/, int /*index*/, std::span<const uint8_t> /*from*/) {}
  // Host memory from which `write` is quickest, or null if any will do. It may be slow to get.
  virtual std::shared_ptr<uint8_t> staging_memory(int64_t /*bytes*/) { return nullptr; }
};

enum class RowsKind : uint8_t {
  kFloat,       // FP32: the residual, branches and logits
  kActivation,  // what flows between operations, at the back end's working precision
  // The output of an RMSNorm. A back end may hold it unscaled, with a factor for each row that its reader applies.
  // So only GEMMs on a Matrix, MoE layers, hold_rows and select_outputs may read it.
  kNormalized,
};

// One row per token. The operation that writes the rows sets `count`.
class Rows : public Resource {
 public:
  Rows(RowsKind kind, int capacity, int width) : kind(kind), capacity(capacity), width(width) {}
  const RowsKind kind;
  const int capacity;
  const int width;
  int count = 0;
};

// One weight matrix made of parts stacked by rows. The parts may differ in type.
struct MatrixSource {
  std::vector<MatrixView> parts;
  std::vector<float> bias;  // empty, or one per row
  bool gated = false;       // two parts, gate then up, for project_gated
  Gating gating;
};

// down * gating(gate * x, up * x), where each product gains its bias if it has one.
struct ExpertSource {
  MatrixView gate;
  MatrixView up;
  MatrixView down;
  std::vector<float> gate_up_bias;  // gate's, then up's
  std::vector<float> down_bias;
};

// Routed experts share the type of each projection, but each has its own scales.
struct ExpertsSource {
  ExpertShape shape;
  MatrixView router;  // [experts, hidden]
  std::vector<ExpertSource> routed;
  ExpertSource shared;       // when shape.shared_width is not 0
  MatrixView shared_router;  // [1, hidden], when shape.shared_gated: the sigmoid of its logit weights the shared expert
  // For a back end with its own memory: how many routed experts it holds, fetching the rest as needed. 0 is all.
  int resident = 0;
  bool from_disk = false;             // the rest do not fit the host's memory either
  std::vector<float> selection_bias;  // one for each expert, under sigmoid scoring
  std::vector<float> router_bias;     // one for each expert, when shape.biased
};

// RMSNorm: x * weight / sqrt(mean(x^2) + epsilon). Loaders fold any "1 +" into the weight.
struct Norm {
  const Vector* weight = nullptr;
  float epsilon = 0;
};

struct AttentionWeights {
  int layer = 0;                        // among the cache's attention layers, which also gives the shape
  Norm query_norm;                      // per head, before RoPE; skipped when its weight is null
  Norm key_norm;                        //
  const Vector* frequencies = nullptr;  // rotary_size/2; the angle is float(position) * frequency, in FP32
  Norm value_norm;                      // per head; skipped when its weight is null
  const Vector* sinks = nullptr;        // if there are any, each head's softmax has this score too, with no value
};

struct DeltaWeights {
  int layer = 0;                       // among the cache's delta layers
  const Vector* conv = nullptr;        // [conv_width, kConvTaps], the last tap for the current token
  const Vector* decay_rate = nullptr;  // -exp(A_log), per value head
  const Vector* decay_bias = nullptr;  // dt_bias, per value head or, for KDA, per channel
  Norm output_norm;                    // per head
};

struct LatentWeights {
  int layer = 0;  // among the cache's latent layers
  Norm latent_norm;
  // With an indexer: the layer norm of its keys, which subtracts the mean and adds a bias.
  Norm index_norm;
  const Vector* index_bias = nullptr;
  const Vector* pool_bias = nullptr;  // [pool_tokens, head_size]
};

struct IndexedWeights {
  int layer = 0;  // among the cache's indexed layers
  Norm query_norm;
  Norm key_norm;
  Norm index_query_norm;
  Norm index_key_norm;
  const Vector* frequencies = nullptr;
};

struct NgramWeights {
  int layer = 0;  // among the cache's n-gram layers
  const HostTable* table = nullptr;
  Norm key_norm;                 // both are norms of the streams
  Norm conv_norm;                //
  const Vector* conv = nullptr;  // [kStreams * width, kConvTaps], the last tap for the current token
};

using StreamParts = std::array<const Rows*, kStreams>;

// Hyper-connections. Turns a token's logits, m = logits / sqrt(mean(streams^2) + norm_epsilon), into its mixing.
// Each of m's three parts is multiplied by its scale and added to its base. Then read = sigmoid(.) + epsilon and
// write = 2 sigmoid(.). The matrix is a softmax along rows, plus epsilon, made doubly stochastic by Sinkhorn's method:
// its columns are divided by (their sum + epsilon), and then rounds - 1 times its rows and its columns.
struct MixingWeights {
  const Vector* base = nullptr;  // kMixingWidth
  std::array<float, 3> scales = {};
  float norm_epsilon = 0;
  float epsilon = 0;
  int rounds = 0;
};

}  // namespace lockstep
