// The arguments of the kernels that route tokens and fetch experts.
#pragma once

#include "backend/cuda/gemm/plan.h"
#include "backend/cuda/moe/tables.h"
#include "backend/cuda/runtime/arguments.h"
#include "backend/diagnostics.h"
#include "backend/shapes.h"

namespace lockstep::cuda {

struct Routing {
  ExpertShape shape;
  const float* bias = nullptr;  // under sigmoid scoring
};

// Which experts of a layer are on the GPU. Slots and experts count from 1 here, so that zeros mean an empty cache.
struct ExpertCache {
  uint32_t clock;
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array
  int32_t slot_of[kMaxExperts];
  int32_t expert_in[kMaxExperts];
  uint32_t last_use[kMaxExperts];
  // NOLINTEND(modernize-avoid-c-arrays)
};

// What the routing kernel prepares for the grouped GEMMs, which read tokens where they lie.
struct GroupedInputs {
  int32_t* lists = nullptr;
  int32_t* progress = nullptr;
  int shared_tiles = 0;
  TokenScales token_scales;
  float* ready_scales = nullptr;
  // Only for native FP8. The rows' own scales become part of the ready ones.
  const Bf16* rows = nullptr;
  int hidden = 0;
  uint8_t* quantized = nullptr;
};

// Where a step keeps a layer's routed experts, in pinned host memory.
struct KeptExperts {
  uint16_t* first = nullptr;  // null if it does not
  int stride = 0;
};

struct RouteArgs {
  uint64_t* stamp = nullptr;
  Routing routing;
  const float* logits = nullptr;
  int logit_stride = 0;
  int tokens = 0;
  int block_tokens = 0;
  int tile_tokens = 0;
  int tile_unit = 0;
  int places_per_expert = 0;
  ExpertChoice* choices = nullptr;
  ExpertDirectory* directory = nullptr;
  ExpertTile* tiles = nullptr;
  int32_t* counters = nullptr;  // zero between launches
  GroupedInputs grouped;        // without lists, in decode, there are no tiles
  KeptExperts kept;

  // Only for a layer in host memory. Experts that find no slot pass through an area that all layers share.
  ExpertCache* cache = nullptr;
  ExpertTraffic* traffic = nullptr;
  ExpertMisses* wanted = nullptr;  // for a layer on disk, the host's copy of the misses
  int slots = 0;
  int first_slot_place = 0;
  int first_passing_place = 0;
};

// Blocks of kMaxExperts threads, with a warp for each of `block_tokens`. With lists, a second row of blocks prepares
// the inputs.
Kernel<RouteArgs> route_kernel();

struct FetchArgs {
  uint64_t* stamp = nullptr;
  const ExpertMisses* misses = nullptr;
  const uint8_t* host = nullptr;  // every expert or, when staged, those of the misses from first to end
  uint8_t* base = nullptr;
  int places_per_expert = 0;
  bool is_staged = false;
  int first_miss = 0;
  int end_miss = kMaxExperts;
};

Kernel<FetchArgs> fetch_experts_kernel();

}  // namespace lockstep::cuda
