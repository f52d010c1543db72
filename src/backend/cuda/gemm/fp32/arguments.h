// The FP32 row product. Its order of sums is fixed: the input is cut into segments, in each of which eight lanes take
// four columns in turn. Lanes are added pairwise, then the segments of a span first to last, then the spans.
#pragma once

#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

inline constexpr int kFloatLanes = 8;
inline constexpr int kFloatSegmentColumns = 256;
inline constexpr int kSpanSegments = 8;

// The kernels for few tokens hold so many segments.
inline constexpr int kFewFloatSpans = 8;
inline constexpr int kFewFloatSegments = kFewFloatSpans * kSpanSegments;
inline constexpr int kFewFloatTokens = 16;

inline constexpr int kFloatTileTokens = 64;
inline constexpr int kFloatTileOutputs = 24;
inline constexpr int kFloatStageColumns = 64;

struct FloatProductArgs {
  uint64_t* stamp = nullptr;
  const float* in = nullptr;
  const float* weights = nullptr;
  float* out = nullptr;
  int tokens = 0;
  int inputs = 0;
  int outputs = 0;
  int out_stride = 0;
  // Tiles leave their sums as [token][plane][output]. A plane is one segment or one span.
  float* partials = nullptr;
  int planes = 0;
  int plane_segments = 0;
};

// The grid is (outputs, any); a block has a thread for each lane of each segment, and at least of each token's spans.
Kernel<FloatProductArgs> few_floats_kernel();
// The grid is (token tiles, planes * output tiles).
KernelShape<FloatProductArgs> float_tiles_kernel();
// A thread for each output of each token.
inline constexpr int kFoldFloatsThreads = 64;
Kernel<FloatProductArgs> fold_floats_kernel();

}  // namespace lockstep::cuda
