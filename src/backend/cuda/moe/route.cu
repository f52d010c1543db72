// The kernels around MoE's grouped GEMMs. In `route`, a warp chooses one token's experts and takes a row of each with
// an atomic add; the last block to finish lays out the sorted rows and tiles, and updates the cache of offloaded
// experts. `fetch_experts` copies the missing ones from the host, and `gather` copies each token to its sorted rows.
//
// The order of an expert's tokens varies from launch to launch. No result does, since a GEMM's rows are independent.
#include "backend/cuda/moe/routing.cuh"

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

__global__ void __launch_bounds__(kMaxExperts) route(const __grid_constant__ RouteArgs args) {
  const int active = args.routing.shape.active;
  const int token = (blockIdx.x * kMaxExperts + threadIdx.x) / 32;
  const int lane = threadIdx.x % 32;
  wait_then_allow_next(args.stamp);
  if (token < args.tokens) {
    const Routing& routing = args.routing;
    const float* logits = args.logits + int64_t{token} * args.logit_stride;
    const auto key = [&](int index) {
      const int present = min(index, routing.shape.experts - 1);
      const uint32_t key =
          routing_key(routing, logits[present], routing.bias != nullptr ? routing.bias[present] : 0.0F, index);
      return index == present ? key : 0;
    };
    const int expert = choose_experts(routing.shape.experts, active, lane, [&](int first) {
      return uint4{key(first), key(first + 1), key(first + 2), key(first + 3)};
    });
    const int row = lane < active ? atomicAdd(args.counters + expert, 1) : 0;
    const float weight = weigh_experts(routing.shape, logits, expert, lane);
    if (lane <= active) args.choices[token * (active + 1) + lane] = {expert, row, weight};
  }
  if (!last_to_arrive(args.counters + kMaxExperts, gridDim.x)) return;

  const int expert = threadIdx.x;
  const int rows = atomicExch(args.counters + expert, 0);
  const int place = args.cache != nullptr ? place_in_cache(args, rows > 0) : expert * args.places_per_expert;
  const int first_row = prefix_sum(round_up(rows, kSortedRowUnit)).before;
  const Prefix tiles = prefix_sum(ceil_div(rows, args.tile_tokens));
  args.directory->first_row[expert] = first_row;
  args.directory->place[expert] = place;
  if (expert == 0) args.directory->tiles = tiles.total;
  for (int first = 0, tile = tiles.before; first < rows; first += args.tile_tokens, ++tile) {
    args.tiles[tile] = {place, first_row + first, first_row + min(rows, first + args.tile_tokens)};
  }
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

__global__ void gather(const __grid_constant__ GatherArgs args) {
  __shared__ int rows[kMaxActiveExperts];
  const int token = blockIdx.x;
  wait_then_allow_next(args.stamp);
  if (threadIdx.x < args.active) {
    ExpertChoice& choice = args.choices[token * (args.active + 1) + threadIdx.x];
    const int row = choice.row + args.directory->first_row[choice.expert];
    rows[threadIdx.x] = row;
    choice.row = row;
    args.sorted_scales[row] = args.token_scales != nullptr ? args.token_scales[token] : 1.0F;
  }
  __syncthreads();
  const int units = args.hidden / 8;
  for (int i = threadIdx.x; i < units; i += blockDim.x) {
    const uint4 unit = reinterpret_cast<const uint4*>(args.in)[int64_t{token} * units + i];
    for (int rank = 0; rank < args.active; ++rank) {
      reinterpret_cast<uint4*>(args.sorted)[int64_t{rows[rank]} * units + i] = unit;
    }
  }
}

}  // namespace

Kernel<RouteArgs> route_kernel() { return route; }
Kernel<FetchArgs> fetch_experts_kernel() { return fetch_experts; }
Kernel<GatherArgs> gather_kernel() { return gather; }

}  // namespace lockstep::cuda
