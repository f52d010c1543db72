// The arguments of the kernels that fill, normalise or copy whole rows. Each has a block for every row.
#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/moe/tables.h"
#include "backend/step.h"

namespace lockstep::cuda {

struct EmbedArgs {
  uint64_t* stamp = nullptr;
  const uint8_t* weight_tiles = nullptr;
  const RowTerms* row_terms = nullptr;
  int k_tiles = 0;
  const TokenId* tokens = nullptr;
  const TokenId* drawn = nullptr;
  float* residual = nullptr;
};

Kernel<EmbedArgs> embed_kernel(Packing packing);

struct NativeEmbedArgs : EmbedArgs {
  Packing packing = Packing::kNativeFp8;
  const BlockScale* block_scales = nullptr;
  int columns = 0;
};

Kernel<NativeEmbedArgs> native_embed_kernel();

struct PlaceArgs {
  uint64_t* stamp = nullptr;
  const int32_t* rows = nullptr;      // of the residual, one for each block
  const float* embeddings = nullptr;  // [block][stride], in pinned host memory
  int stride = 0;
  float* residual = nullptr;
  int width = 0;
};

Kernel<PlaceArgs> place_embeddings_kernel();

struct ExpertOutputs {
  const ExpertChoice* choices = nullptr;  // [token][active + 1]
  int active = 0;
  const Bf16* sorted = nullptr;
  const Bf16* shared = nullptr;
};

struct MixArgs {
  uint64_t* stamp = nullptr;
  ExpertOutputs experts;
  float* branch = nullptr;
  int width = 0;
};

Kernel<MixArgs> mix_kernel();

struct NormalizeArgs {
  uint64_t* stamp = nullptr;
  // At most one of these three is added to the residual first. `update` may alias `normalized`.
  Partials partials;
  ExpertOutputs experts;
  const Bf16* update = nullptr;
  float* residual = nullptr;
  int width = 0;
  const float* weight = nullptr;
  float epsilon = 0;
  Bf16* normalized = nullptr;
  float* scales = nullptr;
};

struct JoinArgs {
  uint64_t* stamp = nullptr;
  const float* embedded = nullptr;
  const float* source = nullptr;
  const int32_t* source_rows = nullptr;
  int width = 0;
  NormArgs embedding_norm;
  NormArgs source_norm;
  NormArgs hidden_norm;
  Bf16* out = nullptr;
};

// The order of these two kernels' sums depends on the block's size, so it is fixed.
inline constexpr int kRowNormThreads = 1024;
Kernel<JoinArgs> join_kernel();

struct HiddenArgs {
  uint64_t* stamp = nullptr;
  const int32_t* rows = nullptr;  // of the residual, one for each block
  const float* residual = nullptr;
  int width = 0;
  NormArgs norm;
  float* out = nullptr;  // [block][width], in pinned host memory
};

Kernel<HiddenArgs> keep_hidden_kernel();

struct WidenArgs {
  uint64_t* stamp = nullptr;
  const Bf16* rows = nullptr;
  TokenScales token_scales;
  int stride = 0;
  float* out = nullptr;
};

Kernel<WidenArgs> widen_kernel();

// Fails on a size that no kernel runs.
void check_hidden_size(int hidden);

}  // namespace lockstep::cuda
