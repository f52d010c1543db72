// Where an expert layer keeps its weights and its intermediate results, and which kernels it runs.
#pragma once

#include <cstdint>

#include "backend/backend.h"
#include "backend/cuda/plan/matrix_plan.h"

namespace lockstep::cuda {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxActiveExperts = 16;
// An expert's place is its distance from the layer's base address, in these units.
inline constexpr int kPlaceBytes = kPanelAlignment;
inline constexpr int kPlaceLimit = 0x7fffffff;

// One expert is one run of bytes: the slabs and row terms of gate and up, then those of down.
struct ExpertLayout {
  Panel gate_up;
  Panel down;

  int64_t bytes() const { return gate_up.bytes() + down.bytes(); }
};

MatrixSource gate_up_of(const ExpertSource& expert);
// The experts' rows, then the shared expert's.
MatrixSource router_of(const ExpertsSource& source);
// Both fail on a shape that cannot run.
ExpertLayout plan_expert(const ExpertSource& expert);
ExpertLayout plan_routed_experts(const ExpertsSource& source);

// Some of one expert's tokens, as rows of the sorted activations.
struct alignas(16) ExpertTile {
  int32_t place = 0;
  int32_t first_row = 0;
  int32_t end_row = 0;
};

// One of a token's choices.
struct alignas(16) ExpertChoice {
  int32_t expert = 0;
  int32_t row = 0;  // among the expert's tokens, and after gathering among the sorted rows
  float weight = 0;
};

struct ExpertMiss {
  int32_t expert = 0;
  int32_t place = 0;
};

// What routing leaves for the kernels after it.
struct ExpertDirectory {
  int32_t tiles;
  int32_t misses;
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array
  int32_t first_row[kMaxExperts];
  int32_t place[kMaxExperts];
  ExpertMiss missed[kMaxExperts];
  // NOLINTEND(modernize-avoid-c-arrays)
};

// Offsets into scratch memory. No size falls as `tokens` grows.
struct ExpertScratch {
  int logit_stride = 0;
  int inner_stride = 0;
  int sorted_rows = 0;
  int64_t logits = 0;
  int64_t directory = 0;
  int64_t choices = 0;
  int64_t tiles = 0;
  int64_t sorted = 0;  // the experts' inputs, and later their outputs
  int64_t sorted_scales = 0;
  int64_t inner = 0;
  int64_t shared_out = 0;
  int64_t bytes = 0;
};

ExpertScratch plan_expert_scratch(const ExpertShape& shape, int hidden, int tokens);

// Large enough that most experts' tokens fill one tile.
int choose_expert_tile(const ExpertShape& shape, int tokens, const Machine& machine);

}  // namespace lockstep::cuda
