// The arguments of the MoE kernels.
#pragma once

#include "backend/cuda/gemm/plan.h"
#include "backend/cuda/moe/decode_plan.h"
#include "backend/cuda/moe/tables.h"
#include "backend/cuda/runtime/arguments.h"
#include "backend/diagnostics.h"
#include "backend/shapes.h"

namespace lockstep::cuda {

struct Routing {
  ExpertShape shape;
  const float* bias = nullptr;  // under sigmoid scoring
};

// ---- Decode: one launch ----

struct ExpertMatrix {
  const uint8_t* weight_tiles = nullptr;  // at place 0
  const RowTerms* row_terms = nullptr;
  GemmShape shape;
  int row_tile_bytes = 0;
  int part_tiles = 0;
  int outputs = 0;
};

// The buffer of exchange.cuh. It starts as zeros, and all layers may share it.
struct ExpertExchange {
  uint32_t* tickets = nullptr;
  uint8_t* halves = nullptr;
  int half_bytes = 0;
};

struct MoeDecodeArgs {
  uint64_t* stamp = nullptr;
  Routing routing;
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array
  ExpertMatrix router[2];  // its submatrices
  ExpertMatrix up[2];      // routed, then shared; one that is absent has no rows
  ExpertMatrix down[2];
  // NOLINTEND(modernize-avoid-c-arrays)
  const int32_t* places = nullptr;  // null where expert e lies at e * places_per_expert
  int places_per_expert = 0;
  GateCurve gate;
  ExpertExchange exchange;
  ExpertSchedule plan;

  int first_token = 0;
  int hidden = 0;
  const Bf16* in = nullptr;
  TokenScales token_scales;
  const Bf16* routed_by = nullptr;
  TokenScales routed_by_scales;
  // The weighted sum is added to `residual` or, without a norm, replaces it.
  float* residual = nullptr;
  const float* norm_weight = nullptr;
  Bf16* normalized = nullptr;
  float* square_sums = nullptr;
};

// The grid is (plan.blocks, tokens), and all of a token's blocks must be resident at once.
Kernel<MoeDecodeArgs> moe_decode_kernel();

// ---- Prefill: tokens are sorted by expert, for a grouped GEMM ----

// Which experts of a layer are on the GPU. Slots and experts count from 1 here, so that zeros mean an empty cache.
struct ExpertCache {
  uint32_t clock;
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array
  int32_t slot_of[kMaxExperts];
  int32_t expert_in[kMaxExperts];
  uint32_t last_use[kMaxExperts];
  // NOLINTEND(modernize-avoid-c-arrays)
};

// What the routing kernel prepares for the kernels of grouped_arguments.h, which read tokens where they lie.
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
  GroupedInputs grouped;        // without lists, tiles count the rows that the gather kernel sorts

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

struct GatherArgs {
  uint64_t* stamp = nullptr;
  const ExpertDirectory* directory = nullptr;
  ExpertChoice* choices = nullptr;
  int active = 0;
  int hidden = 0;
  const Bf16* in = nullptr;
  const float* token_scales = nullptr;
  Bf16* sorted = nullptr;
  float* sorted_scales = nullptr;
};

// A block for each token.
Kernel<GatherArgs> gather_kernel();

}  // namespace lockstep::cuda
