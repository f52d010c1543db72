#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "model/description.h"

namespace lockstep {

// What a tensor is for. Twins depend on the numbers, so new roles go last.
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
  // KDA
  kQueryConv,
  kKeyConv,
  kValueConv,
  kGateLow,
  kGateWide,
  kDecayLow,
  kDecayWide,
  // Latent attention
  kQueryLow,
  kQueryLowNorm,
  kQueryWide,
  kLatent,  // with the shared key
  kLatentNorm,
  kLatentExpansion,  // for each head, rows for its key and then for its value
  kKeyAbsorption,    // in the GGUF layout: the former, each head's transposed
  kValueExpansion,   // and the latter
  kIndexQuery,
  kIndexKey,
  kIndexNorm,
  kIndexBias,
  kIndexWeights,
  kPoolGate,
  kPoolBias,
  kSelectionBias,
  // Residual::kNormed
  kMixerBranchNorm,
  kFeedForwardBranchNorm,
  kLayerScale,
  // Experts beside a plain feed-forward
  kPlainBranchNorm,
  kExpertBranchNorm,
  kExpertNorm,
  kRouterNorm,    // still to be divided by sqrt(hidden)
  kExpertScales,  // no spec lists it: readers fold it into the scale of each expert's down projection
  // Residual::kMixed
  kMixerMixing,
  kMixerMixingBase,
  kMixerMixingScales,
  kFeedForwardMixing,
  kFeedForwardMixingBase,
  kFeedForwardMixingScales,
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
  int groups = 1;  // files give the shape as [groups, rows / groups, cols]
};

// Every tensor that the description calls for, layer by layer. The experts of one projection are consecutive.
std::vector<TensorSpec> tensor_specs(const ModelDescription& description);
// The same for a file of that layout, whichever the description has.
std::vector<TensorSpec> tensor_specs(ModelDescription description, Layout layout);

bool is_routed_expert(Role role);
// Whether a matrix feeds a grouped product.
bool is_grouped(Role role);
// Whether a matrix stands outside the layers and is used as it is.
bool is_lone_matrix(Role role);

}  // namespace lockstep
