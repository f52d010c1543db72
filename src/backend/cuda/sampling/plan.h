// How many blocks share a row of logits. No choice made here changes a bit.
#pragma once

#include <algorithm>

#include "backend/cuda/runtime/features.h"
#include "base/host_device.h"
#include "base/integers.h"

namespace lockstep::cuda {

inline constexpr int kSampleThreads = 1024;
inline constexpr int kSampleBlocks = 8;           // at most, and always for the kernel that reports
inline constexpr int kTeamBlockBytes = 32 << 10;  // of a block's memory that the others of its row reach
inline constexpr int kMaxVocabulary = 1 << 20;

// A block's part of the vocabulary, in words of 32 tokens.
LOCKSTEP_HOST_DEVICE constexpr int sample_block_words(int vocabulary, int blocks) {
  return ceil_div(vocabulary, 32 * blocks);
}

// A block's dynamic shared memory, which has three bits for each of its tokens.
LOCKSTEP_HOST_DEVICE constexpr int sample_set_bytes(int vocabulary, int blocks) {
  return 3 * 4 * sample_block_words(vocabulary, blocks);
}

// A block takes a whole SM, and its barriers and reductions take as long as 30,000 tokens do. So once the rows fill the
// GPU, each gets fewer blocks.
inline int plan_sample_blocks(int rows, int vocabulary, const GpuFeatures& features) {
  // Clusters do not cross the GPU's groups of SMs, which leaves some unused.
  const int usable_sms = features.sms - features.sms / 8;
  int blocks = kSampleBlocks;
  while (blocks > 2 && rows * blocks > usable_sms &&
         kTeamBlockBytes + sample_set_bytes(vocabulary, blocks / 2) <= features.shared_bytes) {
    blocks /= 2;
  }
  return blocks;
}

// The rows of one launch. Without clusters the blocks of a row poll for one another, so all must be resident.
inline int plan_sample_rows(int rows, int blocks, int resident_blocks, const GpuFeatures& features) {
  return features.has(kClusters) ? rows : std::max(resident_blocks / blocks, 1);
}

}  // namespace lockstep::cuda
