// The kernels around MoE's grouped GEMMs. In `route`, a warp chooses one token's experts and takes an entry in the list
// of each with an atomic add; the last block to finish cuts the lists into tiles, and updates the cache of offloaded
// experts. Other blocks meanwhile scale or quantise the inputs. `fetch_experts` copies the missing experts from the
// host.
//
// The order of an expert's tokens varies from launch to launch. No result does, since a GEMM's rows are independent.
#include "backend/cuda/gemm/native/quantize.cuh"
#include "backend/cuda/moe/routing.cuh"
#include "backend/cuda/weights/native_layout.h"

namespace lockstep::cuda {
namespace {

struct Prefix {
  int before;
  int total;
};

// Called by a whole block of kMaxExperts threads.
__device__ Prefix prefix_sum(int value) {
  __shared__ int warp_totals[kMaxExperts / 32];
  const int lane = threadIdx.x % 32;
  int running = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kFullWarp, running, distance);
    if (lane >= distance) running += earlier;
  }
  __syncthreads();
  if (lane == 31) warp_totals[threadIdx.x / 32] = running;
  __syncthreads();
  const int of_warp = lane < kMaxExperts / 32 ? warp_totals[lane] : 0;
  return {running - value + __reduce_add_sync(kFullWarp, lane < threadIdx.x / 32 ? of_warp : 0),
          __reduce_add_sync(kFullWarp, of_warp)};
}

// Lists the slots that this step does not use, longest unused first, and returns their number.
__device__ int list_victims(const ExpertCache& cache, int slots, uint32_t now, int* victims) {
  __shared__ uint32_t ages[kMaxExperts];
  const int slot = threadIdx.x;
  const uint32_t age = slot < slots ? now - cache.last_use[slot] : 0;
  ages[slot] = age;
  const int count = __syncthreads_count(age > 0);
  int older = 0;
  for (int other = 0; other < slots; ++other) older += ages[other] > age || (ages[other] == age && other < slot);
  if (age > 0) victims[older] = slot;
  __syncthreads();
  return count;
}

// A thread for each expert. Returns its place for this step, if it is needed.
__device__ int place_in_cache(const RouteArgs& args, bool needed) {
  __shared__ int victims[kMaxExperts];
  ExpertCache& cache = *args.cache;
  const int expert = threadIdx.x;
  const uint32_t now = cache.clock + 1;
  int slot = cache.slot_of[expert] - 1;
  if (needed && slot >= 0) cache.last_use[slot] = now;
  const bool missed = needed && slot < 0;
  const Prefix miss = prefix_sum(missed ? 1 : 0);
  const int uses = __syncthreads_count(needed);
  const int vacancies = miss.total > 0 ? list_victims(cache, args.slots, now, victims) : 0;
  if (missed && miss.before < vacancies) {
    slot = victims[miss.before];
    if (const int evicted = cache.expert_in[slot]; evicted > 0) cache.slot_of[evicted - 1] = 0;
    cache.expert_in[slot] = expert + 1;
    cache.slot_of[expert] = slot + 1;
    cache.last_use[slot] = now;
  }
  const int place = slot >= 0 ? args.first_slot_place + slot * args.places_per_expert
                              : args.first_passing_place + expert * args.places_per_expert;
  for (ExpertMisses* misses : {&args.directory->misses, args.wanted}) {
    if (misses != nullptr && missed) misses->list[miss.before] = {expert, place};
    if (misses != nullptr && expert == 0) misses->count = miss.total;
  }
  if (expert == 0) {
    cache.clock = now;
    args.traffic->uses += uses;
    args.traffic->misses += miss.total;
    args.traffic->bytes += int64_t{miss.total} * args.places_per_expert * kPlaceBytes;
  }
  return place;
}

// Called by a whole warp. The arithmetic is that of the quantize kernel.
__device__ float quantize_row(const GroupedInputs& inputs, int token, int lane) {
  const int columns = round_up(inputs.hidden, kFp8BlockCols);
  const Bf16* row = inputs.rows + int64_t{token} * inputs.hidden;
  uint32_t peak = 0;
#pragma unroll 4
  for (int column = lane * Sixteen::kCols; column < inputs.hidden; column += 32 * Sixteen::kCols) {
    Sixteen values;
    values.load(row + column);
    peak = max(peak, values.peak());
  }
  const float scale = row_scale(__reduce_max_sync(kFullWarp, peak), kE4m3Max);
  const float factor = 1 / scale;
#pragma unroll 4
  for (int column = lane * Sixteen::kCols; column < columns; column += 32 * Sixteen::kCols) {
    Sixteen values;
    if (column < inputs.hidden) values.load(row + column);
    *reinterpret_cast<uint4*>(inputs.quantized + int64_t{token} * columns + column) = values.to_fp8(factor);
  }
  return scale;
}

__device__ void prepare_input(const GroupedInputs& inputs, int token, int lane) {
  const float own_scale = inputs.quantized != nullptr ? quantize_row(inputs, token, lane) : 1.0F;
  const float scale = token_scale(inputs.token_scales, token, lane) * own_scale;
  if (lane == 0) inputs.ready_scales[token] = scale;
}

// A thread for each expert, in the last block to finish.
__device__ void lay_out_tiles(const RouteArgs& args) {
  const GroupedInputs& grouped = args.grouped;
  const int expert = threadIdx.x;
  const int rows = atomicExch(args.counters + expert, 0);
  const int place = args.cache != nullptr ? place_in_cache(args, rows > 0) : expert * args.places_per_expert;
  args.directory->place[expert] = place;
  if (grouped.lists == nullptr) return;
  const int first_row = expert * args.tokens;
  const int own_tiles = ceil_div(rows, args.tile_tokens);
  const Prefix tiles = prefix_sum(own_tiles);
  if (expert == 0) args.directory->tiles = tiles.total;
  for (int tile = 0, first = 0; tile < own_tiles; ++tile) {
    const int end = min(rows, first + round_up(ceil_div(rows - first, own_tiles - tile), args.tile_unit));
    args.tiles[tiles.before + tile] = {place, first_row + first, first_row + end};
    first = end;
  }
  for (int i = threadIdx.x; i <= grouped.shared_tiles + tiles.total; i += kMaxExperts) grouped.progress[i] = 0;
}

// Called by a whole warp. Lane r gets choice r.
__device__ int choose_for_token(const Routing& routing, const float* logits, int lane) {
  const auto key = [&](int index) {
    const int present = min(index, routing.shape.experts - 1);
    const uint32_t key =
        routing_key(routing, logits[present], routing.bias != nullptr ? routing.bias[present] : 0.0F, index);
    return index == present ? key : 0;
  };
  return choose_experts(routing.shape.experts, routing.shape.active, lane, [&](int first) {
    return uint4{key(first), key(first + 1), key(first + 2), key(first + 3)};
  });
}

__global__ void __launch_bounds__(kMaxExperts) route(const __grid_constant__ RouteArgs args) {
  // How many of the block's tokens choose each expert, and then where their entries begin. One atomic add for each
  // choice would queue at the few cache lines that hold the counters.
  __shared__ int entries[kMaxExperts];
  const int active = args.routing.shape.active;
  const int token = blockIdx.x * args.block_tokens + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const bool is_live = threadIdx.x / 32 < args.block_tokens && token < args.tokens;
  entries[threadIdx.x] = 0;
  __syncthreads();
  wait_then_allow_next(args.stamp);
  if (blockIdx.y > 0) {
    if (is_live) prepare_input(args.grouped, token, lane);
    return;
  }
  const float* logits = args.logits + int64_t{token} * args.logit_stride;
  const int expert = is_live ? choose_for_token(args.routing, logits, lane) : 0;
  int row = is_live && lane < active ? atomicAdd(entries + expert, 1) : 0;
  __syncthreads();
  const int count = entries[threadIdx.x];
  const int first = count > 0 ? atomicAdd(args.counters + threadIdx.x, count) : 0;
  const float weight = is_live ? weigh_experts(args.routing.shape, logits, expert, lane) : 0.0F;
  entries[threadIdx.x] = first;
  __syncthreads();
  row += entries[expert];
  if (args.grouped.lists != nullptr && is_live && lane < active) {
    args.grouped.lists[expert * args.tokens + row] = token * kMaxActiveExperts + lane;
    row = lane * args.tokens + token;
  }
  if (is_live && lane <= active) args.choices[token * (active + 1) + lane] = {expert, row, weight};
  if (args.kept.first != nullptr && is_live && lane < active) args.kept.first[token * args.kept.stride + lane] = expert;
  if (last_to_arrive(args.counters + kMaxExperts, gridDim.x)) lay_out_tiles(args);
}

__global__ void fetch_experts(const __grid_constant__ FetchArgs args) {
  constexpr int kUnitsPerPlace = kPlaceBytes / sizeof(uint4);
  wait_then_allow_next(args.stamp);
  const int units = args.places_per_expert * kUnitsPerPlace;
  const int end = min(args.misses->count, args.end_miss);
  for (int index = args.first_miss; index < end; ++index) {
    const ExpertMiss miss = args.misses->list[index];
    const int64_t position = args.is_staged ? index - args.first_miss : miss.expert;
    const uint4* from = reinterpret_cast<const uint4*>(args.host) + position * units;
    uint4* to = reinterpret_cast<uint4*>(args.base) + int64_t{miss.place} * kUnitsPerPlace;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < units; i += gridDim.x * blockDim.x)
      to[i] = __ldcv(from + i);
  }
}

}  // namespace

Kernel<RouteArgs> route_kernel() { return route; }
Kernel<FetchArgs> fetch_experts_kernel() { return fetch_experts; }

}  // namespace lockstep::cuda
