#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "model/description.h"

namespace lockstep {

// What a tensor is for.
enum class Role : uint8_t {
  kEmbedding,
  kHead,
  kFinalNorm,
  kMixerNorm,
  kQuery,
  kKey,
  kValue,
  kAttentionOutput,
  kQueryBias,
  kKeyBias,
  kValueBias,
  kOutputBias,
  kQueryNorm,
  kKeyNorm,
  kDeltaInput,  // q, k and v
  kDeltaGate,   // z
  kDeltaDecay,  // a
  kDeltaBeta,   // b
  kDeltaOutput,
  kConv,
  kDecayRate,
  kDecayBias,
  kDeltaNorm,
  kFeedForwardNorm,
  kGate,
  kUp,
  kDown,
  kRouter,
  kExpertGate,
  kExpertUp,
  kExpertDown,
  kSharedRouter,
  kSharedGate,
  kSharedUp,
  kSharedDown,
  kDraftEmbeddingNorm,
  kDraftHiddenNorm,
  kDraftJoin,
  kDraftFinalNorm,
  kDraftEmbedding,
  kDraftHead,
};

inline constexpr int kNoLayer = -1;

struct TensorKey {
  Role role = Role::kEmbedding;
  int layer = kNoLayer;
  int expert = 0;

  auto operator<=>(const TensorKey&) const = default;
};

// A matrix stays where it is stored. A vector is small, and is read as FP32 values.
struct TensorSpec {
  TensorKey key;
  int rows = 0;
  int cols = 1;
  bool is_matrix = false;
};

// Every tensor that the description calls for, layer by layer. The experts of one projection are consecutive.
std::vector<TensorSpec> tensor_specs(const ModelDescription& description);

bool is_routed_expert(Role role);
// Whether the family's safetensors hold this vector less one.
bool is_zero_centred(const ModelDescription& description, Role role);

// Of a text-only save. A routed expert is named as a tensor of its own.
std::string safetensors_name(const ModelDescription& description, const TensorKey& key);
// A layer's routed experts share one name.
std::string gguf_name(const ModelDescription& description, const TensorKey& key);

}  // namespace lockstep
