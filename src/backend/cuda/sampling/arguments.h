// The arguments of the sampling kernel.
#pragma once

#include "backend/cuda/runtime/arguments.h"
#include "backend/step.h"

namespace lockstep::cuda {

inline constexpr int kSampleBlocks = 8;  // one cluster for each row
inline constexpr int kMaxVocabulary = 1 << 20;

struct SampleArgs {
  uint64_t* stamp = nullptr;
  const float* logits = nullptr;
  int stride = 0;
  int vocabulary = 0;
  const StepOutput* outputs = nullptr;
  const int32_t* pool = nullptr;  // first_edit and first_mask_word count its words
  Sample* samples = nullptr;
  TokenId* drawn = nullptr;
  float* kept_logits = nullptr;  // [row][vocabulary], or null
};

KernelShape<SampleArgs> sample_kernel();

// Fails on a size that the kernel does not run.
void check_vocabulary(int vocabulary);

}  // namespace lockstep::cuda
