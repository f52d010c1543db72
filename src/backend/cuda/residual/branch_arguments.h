// Operations on FP32 rows: branches and hyper-connections.
#pragma once

#include "backend/cuda/runtime/arguments.h"
#include "backend/shapes.h"

namespace lockstep::cuda {

// A block takes so many columns of a row at a time, four to a thread.
inline constexpr int kResidualThreads = 256;
inline constexpr int kResidualColumns = 4 * kResidualThreads;

struct ElementArgs {
  uint64_t* stamp = nullptr;
  float* values = nullptr;
  int64_t count = 0;  // a multiple of 4
  float operand = 0;
};

Kernel<ElementArgs> scale_kernel();
Kernel<ElementArgs> soft_cap_kernel();

// Where the new residual goes, and its normalised form.
struct ResidualTarget {
  float* residual = nullptr;
  int width = 0;
  NormArgs norm;
  Bf16* normalized = nullptr;
  float* scales = nullptr;
  float* square_sums = nullptr;  // if set, several blocks share a row and its reader computes the scale
};

struct MergeArgs {
  uint64_t* stamp = nullptr;
  float* branch = nullptr;
  NormArgs norm;
  const float* other = nullptr;
  NormArgs other_norm;
  int width = 0;
};

// A block for each token.
Kernel<MergeArgs> merge_branches_kernel();

struct AddBranchArgs {
  uint64_t* stamp = nullptr;
  const float* branch = nullptr;
  NormArgs branch_norm;
  float factor = 0;
  ResidualTarget target;
};

// The grid is (tokens, blocks that share a row). Shared memory has a float for each group of the norm.
Kernel<AddBranchArgs> add_branch_kernel();

inline constexpr int kMixingStride = round_up(kMixingWidth, kTileCols);
// The squares of a token's streams are first added pairwise in runs of so many columns.
inline constexpr int kSquareRun = 64;

struct ScatterArgs {
  uint64_t* stamp = nullptr;
  const float* branch = nullptr;
  const float* mixing = nullptr;  // may be null
  float* streams = nullptr;
  int width = 0;  // of one stream
  int tokens = 0;
};

// The grid is (tokens, parts of a row).
Kernel<ScatterArgs> scatter_streams_kernel();

struct MixingArgs {
  const float* base = nullptr;  // null for the mean of the streams
  float read_scale = 0;
  float write_scale = 0;
  float matrix_scale = 0;
  float norm_epsilon = 0;
  float epsilon = 0;
  int rounds = 0;
  float* rows = nullptr;
};

struct GatherStreamsArgs {
  uint64_t* stamp = nullptr;
  const float* streams = nullptr;
  MixingArgs mixing;
  ResidualTarget target;
};

// A block for each token, whose last warp makes the mixing. Shared memory is [streams | runs' squares | groups'].
inline constexpr int kGatherThreads = kResidualThreads + 32;
constexpr int gather_shared_bytes(int width) {
  return 4 * (kStreams * width + kStreams * width / kSquareRun + width / kNormGroup);
}
Kernel<GatherStreamsArgs> gather_streams_kernel();

// In decode, a scatter, the FP32 GEMM of its result and the gather that follows are fused into two launches.
struct FusedGatherArgs {
  uint64_t* stamp = nullptr;
  ScatterArgs scatter;
  const float* weights = nullptr;
  MixingArgs mixing;
  ResidualTarget target;
  // What the first leaves for the second. Other blocks of the first still need the old streams.
  float* new_streams = nullptr;
  float* square_runs = nullptr;
  float* part_sums = nullptr;  // [token][split-K part][output]
};

inline constexpr int kFusedBlockTokens = 4;

// The grid is (split-K parts, blocks of tokens).
Kernel<FusedGatherArgs> scatter_project_kernel();
// The grid is (tokens, 1 + parts of a row); the first block of each token makes the mixing.
Kernel<FusedGatherArgs> reduce_gather_kernel();

// Fails unless the hyper-connections of a token fit the gather's shared memory.
void check_hyper_connections(int hidden, const GpuFeatures& features);

}  // namespace lockstep::cuda
