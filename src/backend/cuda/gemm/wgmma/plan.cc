#include "backend/cuda/gemm/wgmma/plan.h"

#include <algorithm>
#include <cmath>

#include "base/integers.h"

namespace lockstep::cuda {
namespace {

constexpr int kSwizzleBytes = 1024;
constexpr int kBandTokens = 2048;
constexpr int kLeadBytes = 80 << 10;

bool is_fp8(const GemmShape& shape) { return shape.packing == Packing::kNativeFp8; }

// Whether results that are not split pass through shared memory.
bool is_staged(const WgmmaProblem& problem) { return problem.is_aligned && problem.epilogue != Epilogue::kFloat; }

// Of one row tile.
int slice_weight_bytes(const GemmShape& shape) {
  return is_fp8(shape) ? kFp8BlockBytes : weight_tile_bytes(shape.packing);
}

int64_t partial_bytes(const WgmmaProblem& problem) {
  return int64_t{problem.shape.k_parts} * problem.tokens * problem.shape.row_tiles * kTileRows * 4;
}

// Those that have a kernel.
std::vector<WgmmaTile> tiles_of(const GemmShape& shape) {
  std::vector<WgmmaTile> tiles;
  for (const Sharing sharing : {Sharing::kNone, Sharing::kWeights, Sharing::kInputs}) {
    for (const int tokens : {16, 32, 64, 128}) {
      for (const int groups : {1, 2, 3}) tiles.push_back({groups, tokens, sharing});
    }
    for (const int tokens : {is_fp8(shape) ? 192 : 176, 256}) tiles.push_back({2, tokens, sharing});
  }
  // Each block of a cluster loads half of the weights that they share, and TMA writes to multiples of 128 bytes.
  std::erase_if(tiles, [&](const WgmmaTile& tile) {
    return tile.groups * kGroupRowTiles / tile.cluster_tokens() * slice_weight_bytes(shape) % 128 != 0;
  });
  return tiles;
}

// The constants of these three estimates were fitted to the times of every tile, for the four matrices of a 9B model's
// layer in FP8, NVFP4 and BF16, at 16 to 8,192 tokens. The plan that they choose took 2% longer than the best, on
// average.

// How long an SM takes for one k-slice of a tile when its operands are there.
double slice_cycles(const GemmShape& shape, const WgmmaTile& tile) {
  const double tokens = tile.tokens;
  if (is_fp8(shape)) {
    const double group = std::max(110 + 0.9 * tokens, (2 + tokens / 600) * tokens);
    return tile.groups == 1 ? group : std::max(tile.groups * group, group + 170);
  }
  const int expanding = shape.packing == Packing::kBf16 ? 80 : 155;
  const double group = std::max(expanding + 1.45 * tokens, 2.35 * tokens);
  return tile.groups == 1 ? group + 60 : tile.groups * group;
}

// An RMSNorm runs anyway, and adds a few megabytes in no more time. Otherwise that takes a launch of its own.
double reduction_cycles(const WgmmaProblem& problem) {
  const auto bytes = static_cast<double>(partial_bytes(problem));
  return problem.epilogue == Epilogue::kAddToResidual ? std::max(bytes - 6e6, 0.0) / 1800 : 2100 + bytes / 1600;
}

// A GEMM waits for the SMs, for L2 or for memory.
int64_t estimate_cycles(const WgmmaProblem& problem, const WgmmaPlan& plan, const GpuFeatures& features) {
  // Bytes in a cycle: what one SM can take, and what each gets when all of them read.
  constexpr double kSmRate = 74;
  constexpr double kCacheRate = 40;
  constexpr double kMemoryRate = 15.5;
  // Weights that are requested twice are often still on their way from memory.
  constexpr double kWeightsFactor = 1.1;
  constexpr int kTileCycles = 2800;
  constexpr int kClusterCycles = 130;
  const GemmShape& shape = problem.shape;
  const WgmmaTile& tile = plan.tile;
  const double weights = tile.groups * kGroupRowTiles * slice_weight_bytes(shape);
  const double inputs = tile.tokens * kSliceBytes;
  const double slice = std::max(slice_cycles(shape, tile), (weights + inputs) / kSmRate);
  const int storing = (plan.splits > 1 ? 15 : 6) * tile.groups * tile.tokens;
  const double on_sms = plan.rounds() * (plan.slices * slice + kTileCycles + storing);
  const double tile_bytes = kWeightsFactor * weights / tile.cluster_tokens() + inputs / tile.cluster_rows();
  const double from_cache = tile_bytes * plan.slices * plan.tiles() / (kCacheRate * features.sms);
  const double from_memory =
      1.0 * shape.row_tiles * shape.k_tiles * weight_tile_bytes(shape.packing) / (kMemoryRate * features.sms);
  // A soft maximum, since the three never overlap perfectly.
  const double cycles = std::sqrt(std::hypot(on_sms * on_sms, from_cache * from_cache, from_memory * from_memory));
  return std::llround(cycles + (tile.cluster() > 1 ? kClusterCycles : 0) +
                      (plan.splits > 1 ? reduction_cycles(problem) : 0));
}

void fit_stages(WgmmaPlan& plan, const WgmmaProblem& problem, const GpuFeatures& features) {
  // Small tiles leave registers for a block of the RMSNorm that follows, and this for it to start beside them.
  constexpr int kNormBytes = 5 << 10;
  const WgmmaTile& tile = plan.tile;
  const int slices = stage_slices(is_fp8(problem.shape), tile.groups, tile.tokens);
  plan.input_stage_bytes = slices * tile.tokens * kSliceBytes;
  plan.weight_stage_bytes = slices * tile.groups * kGroupRowTiles * slice_weight_bytes(problem.shape);
  plan.stage_bytes = round_up(plan.input_stage_bytes + plan.weight_stage_bytes, kSwizzleBytes);
  if (plan.splits == 1 && is_staged(problem)) {
    plan.staged_bytes = tile.tokens * kGroupRows * (problem.epilogue == Epilogue::kGated ? 1 : 2);
  }
  const int fixed = tile.groups * (plan.staged_bytes + tile.tokens * 4) + kRingBarrierBytes;
  const int budget = features.shared_bytes - (tile.tokens <= 64 ? kNormBytes : 0);
  plan.stages = std::min(kMaxStages, (budget - fixed) / plan.stage_bytes);
  plan.shared_bytes = fixed + plan.stages * plan.stage_bytes;
}

// With few tokens, more requests than memory needs to stay busy would only delay the kernel before and the inputs.
int stages_in_flight(const WgmmaPlan& plan, int tokens, const GpuFeatures& features) {
  constexpr int kBytesForEachSm = 40 << 10;
  if (tokens > 128) return plan.stages;
  const int bytes = kBytesForEachSm * (features.sms / plan.blocks) * plan.tile.cluster_tokens();
  return std::min(ceil_div(bytes, plan.weight_stage_bytes), plan.stages);
}

// With at most `sms` blocks.
WgmmaPlan plan_tile(const WgmmaProblem& problem, const WgmmaTile& tile, int splits, int sms,
                    const GpuFeatures& features) {
  const GemmShape& shape = problem.shape;
  WgmmaPlan plan{.tile = tile, .splits = splits, .slices = shape.k_tiles / (is_fp8(shape) ? 2 : splits)};
  plan.row_items = ceil_div(shape.row_tiles, kGroupRowTiles * tile.groups * tile.cluster_rows()) * splits;
  plan.token_items = ceil_div(problem.tokens, tile.tokens * tile.cluster_tokens());
  plan.band_items = ceil_div(kBandTokens, tile.tokens * tile.cluster_tokens());
  plan.blocks = std::min(plan.items(), sms / tile.cluster()) * tile.cluster();
  plan.threads = 128 * tile.groups + (trades_registers(is_fp8(shape), tile.groups, tile.tokens) ? 128 : 64);
  fit_stages(plan, problem, features);
  plan.in_flight = stages_in_flight(plan, problem.tokens, features);
  plan.lead_stages = kLeadBytes / plan.weight_stage_bytes;
  // So few readers come at nearly the same time.
  plan.reads_once = plan.token_items <= 4;
  plan.cycles = estimate_cycles(problem, plan, features);
  return plan;
}

std::vector<WgmmaPlan> unsplit_plans(const WgmmaProblem& problem, int sms, const GpuFeatures& features) {
  std::vector<WgmmaPlan> plans;
  for (const WgmmaTile& tile : tiles_of(problem.shape)) {
    const bool keeps_order = problem.shape.k_parts == 1 || tile_reduces(tile.groups, tile.tokens);
    const bool can_store = is_staged(problem) || !tile_only_stages(is_fp8(problem.shape), tile.tokens);
    if (keeps_order && can_store && tile.cluster() <= sms) plans.push_back(plan_tile(problem, tile, 1, sms, features));
  }
  return plans;
}

WgmmaPlan quickest(const std::vector<WgmmaPlan>& plans) { return std::ranges::min(plans, {}, &WgmmaPlan::cycles); }

}  // namespace

std::vector<WgmmaPlan> wgmma_plans(const WgmmaProblem& problem, const GpuFeatures& features) {
  std::vector<WgmmaPlan> plans = unsplit_plans(problem, features.sms, features);
  if (problem.shape.k_parts == 1 || partial_bytes(problem) > kPartialsBytes) return plans;
  for (const WgmmaTile& tile : tiles_of(problem.shape)) {
    if (tile.cluster() > features.sms) continue;
    plans.push_back(plan_tile(problem, tile, problem.shape.k_parts, features.sms, features));
  }
  return plans;
}

WgmmaPlan plan_wgmma_gemm(const WgmmaProblem& problem, const GpuFeatures& features) {
  return quickest(wgmma_plans(problem, features));
}

std::optional<WgmmaPlan> plan_beside(const WgmmaProblem& problem, const WgmmaPlan& other, const GpuFeatures& features) {
  WgmmaPlan best = quickest(unsplit_plans(problem, features.sms, features));
  int64_t delay = best.cycles;
  const int last_round = other.tiles() - (other.rounds() - 1) * other.blocks;
  if (last_round < features.sms) {
    const WgmmaPlan hidden = quickest(unsplit_plans(problem, features.sms - last_round, features));
    if (const int64_t rest = hidden.cycles - other.cycles / other.rounds(); rest < delay) {
      best = hidden;
      delay = rest;
    }
  }
  return delay <= plan_wgmma_gemm(problem, features).cycles ? std::optional(best) : std::nullopt;
}

}  // namespace lockstep::cuda
