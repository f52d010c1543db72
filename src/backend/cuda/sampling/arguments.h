// The arguments of the kernels that choose the rows of a step's outputs, count tokens and sample.
#pragma once

#include "backend/cuda/runtime/arguments.h"
#include "backend/cuda/sampling/plan.h"
#include "backend/step.h"
#include "base/host_device.h"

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

// What the kernel leaves for one output, in pinned host memory.
struct SampleRecord {
  TokenLogprob drawn;
  int32_t rank = 0;
  int32_t top_count = 0;
  // Set by the host: how many bytes after this record its top logprobs lie, and after them its sampling mask, with a
  // bit for each token.
  int64_t report_offset = 0;
};

// Whether an output asks for more than a token and its raw logprob.
LOCKSTEP_HOST_DEVICE inline bool has_report(const StepOutput& output) {
  return output.top_logprobs > 0 || output.processed_logprobs || output.keep_rank || output.sampling_mask_words > 0;
}

struct SampleArgs {
  uint64_t* stamp = nullptr;
  const float* logits = nullptr;
  const float* counts = nullptr;  // with the stride of the logits
  int stride = 0;
  int vocabulary = 0;
  const StepOutput* outputs = nullptr;
  const int32_t* pool = nullptr;    // first_edit counts its words
  const uint32_t* masks = nullptr;  // in pinned host memory
  SampleRecord* samples = nullptr;
  TokenId* drawn = nullptr;
  float* kept_logits = nullptr;  // [row][vocabulary], or null
  // Without clusters: kTeamBlockBytes for each block, and a counter for each row, which is zero between launches.
  char* team_memory = nullptr;
  int32_t* team_counters = nullptr;
};

Kernel<SampleArgs> sample_kernel();
// The same, for a step in which some output has a report.
Kernel<SampleArgs> reporting_sample_kernel();

// Fails on a size that the kernel does not run.
void check_vocabulary(int vocabulary);

}  // namespace lockstep::cuda
