// The arguments of the kernels that choose the rows of a step's outputs, count tokens and sample.
#pragma once

#include "backend/cuda/runtime/arguments.h"
#include "backend/step.h"

namespace lockstep::cuda {

// A block copies one normalised row, and gives the copy a ready scale.
struct HoldArgs {
  uint64_t* stamp = nullptr;
  const RowHold* holds = nullptr;
  const Bf16* rows = nullptr;
  TokenScales token_scales;
  int stride = 0;
  Bf16* held = nullptr;
  float* held_scales = nullptr;
};

Kernel<HoldArgs> hold_kernel();

struct SelectArgs {
  uint64_t* stamp = nullptr;
  const StepOutput* outputs = nullptr;
  const Bf16* rows = nullptr;
  TokenScales token_scales;
  const Bf16* held = nullptr;
  const float* held_scales = nullptr;
  int stride = 0;
  Bf16* selected = nullptr;
  float* selected_scales = nullptr;
};

Kernel<SelectArgs> select_kernel();

// Where a step's count updates lie in the pool, in words. The kernel reads this, so one graph serves any number.
struct CountLists {
  int32_t first_update = 0;
  int32_t updates = 0;
  int32_t first_token = 0;
};

inline constexpr int kCountBlocks = 64;  // each takes every 64th update

struct CountArgs {
  uint64_t* stamp = nullptr;
  const CountLists* lists = nullptr;
  const int32_t* pool = nullptr;
  const TokenId* drawn = nullptr;
  float* counts = nullptr;
  int stride = 0;
  int vocabulary = 0;
};

KernelShape<CountArgs> count_kernel();

inline constexpr int kSampleBlocks = 8;  // one cluster for each row
inline constexpr int kMaxVocabulary = 1 << 20;

struct SampleArgs {
  uint64_t* stamp = nullptr;
  const float* logits = nullptr;
  const float* counts = nullptr;  // with the stride of the logits
  int stride = 0;
  int vocabulary = 0;
  const StepOutput* outputs = nullptr;
  const int32_t* pool = nullptr;    // first_edit counts its words
  const uint32_t* masks = nullptr;  // in pinned host memory
  Sample* samples = nullptr;
  TokenId* drawn = nullptr;
  float* kept_logits = nullptr;  // [row][vocabulary], or null
};

KernelShape<SampleArgs> sample_kernel(int vocabulary);

// Fails on a size that the kernel does not run.
void check_vocabulary(int vocabulary);

}  // namespace lockstep::cuda
