// The arguments of a vision tower's kernels. All rows have widths that are multiples of 64, and so no padding.
#pragma once

#include "backend/cuda/runtime/arguments.h"
#include "backend/vision.h"

namespace lockstep::cuda {

// These kernels give a warp to each row.
inline constexpr int kVisionRowWarps = 8;

struct PatchArgs {
  uint64_t* stamp = nullptr;
  int rows = 0;
  const uint8_t* pixels = nullptr;
  int picture_width = 0;
  int patch_size = 0;
  PatchGrid grid;
  float mean[3] = {};       // NOLINT(modernize-avoid-c-arrays): kernels cannot index a std::array
  float deviation[3] = {};  // NOLINT(modernize-avoid-c-arrays)
  Bf16* out = nullptr;
  int width = 0;
};

struct PositionArgs {
  uint64_t* stamp = nullptr;
  int rows = 0;
  PatchGrid grid;
  PositionTable kind = PositionTable::kSquare;
  int side = 0;
  const float* table = nullptr;
  float* residual = nullptr;
  int width = 0;
};

// A row is one run of the norm.
struct LayerNormArgs {
  uint64_t* stamp = nullptr;
  int rows = 0;
  const Bf16* update = nullptr;
  float* residual = nullptr;
  int width = 0;
  NormArgs norm;
  const float* bias = nullptr;
  Bf16* out = nullptr;
};

struct GeluArgs {
  uint64_t* stamp = nullptr;
  int rows = 0;
  Gelu kind = Gelu::kTanh;
  GateCurve curve;
  const Bf16* in = nullptr;
  int in_width = 0;
  Bf16* out = nullptr;
  int width = 0;
};

// Of each pair of pointers, one is null.
struct ClampArgs {
  uint64_t* stamp = nullptr;
  int rows = 0;
  const Bf16* in = nullptr;
  const float* float_in = nullptr;
  TokenScales scales;
  int width = 0;
  float low = 0;
  float high = 0;
  Bf16* out = nullptr;
  float* float_out = nullptr;
  int out_stride = 0;
};

struct PoolArgs {
  uint64_t* stamp = nullptr;
  int rows = 0;
  const float* residual = nullptr;
  int count = 0;
  const float* scale = nullptr;
  const float* bias = nullptr;
  float* out = nullptr;
  int width = 0;
};

struct AddEmbeddingsArgs {
  uint64_t* stamp = nullptr;
  int rows = 0;
  const int32_t* targets = nullptr;   // rows of the residual
  const float* embeddings = nullptr;  // in pinned host memory
  int stride = 0;
  float* residual = nullptr;
  int width = 0;
};

Kernel<PatchArgs> cut_patches_kernel();
Kernel<PositionArgs> add_positions_kernel();
Kernel<LayerNormArgs> layer_norm_kernel(int width);
Kernel<GeluArgs> gelu_kernel();
Kernel<ClampArgs> clamp_kernel();
Kernel<PoolArgs> pool_kernel();
Kernel<AddEmbeddingsArgs> add_embeddings_kernel();

struct PatchAttentionArgs {
  uint64_t* stamp = nullptr;
  PatchAttentionShape shape;
  PatchGrid grid;
  NormArgs norms[3];  // NOLINT(modernize-avoid-c-arrays)
  const float* rotations = nullptr;
  Bf16* projected = nullptr;
  Bf16* out = nullptr;
};

inline constexpr int kMostPatchHeadSize = 72;
inline constexpr int kPatchTileRows = 128;

// The grid is (patches), with a row of queries, keys and values as floats in shared memory.
Kernel<PatchAttentionArgs> patch_inputs_kernel();
// The grid is (tiles of queries, heads).
KernelShape<PatchAttentionArgs> patch_attention_kernel(int head_size);

}  // namespace lockstep::cuda
