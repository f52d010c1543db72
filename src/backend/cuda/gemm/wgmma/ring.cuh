// The ring of stages of the wgmma GEMMs, and its two producers. Weights and inputs each have a thread and "full"
// barriers of their own, so that weights load while the kernel before still runs. In a cluster, a stage is empty once
// the consumers of both blocks have left it.
#pragma once

#include "backend/cuda/gemm/wgmma/arguments.h"
#include "backend/cuda/runtime/ptx.cuh"

namespace lockstep::cuda {

// Both load the box at (0, y, z). A `policy` of 0 is none, which is a little quicker than evict_normal.
__device__ inline void load_box(uint32_t to, const CUtensorMap& map, uint32_t barrier, uint64_t policy, int y, int z) {
  if (policy != 0) return tma_load(to, map, barrier, policy, 0, y, z);
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %3, %4}], [%2];" ::"r"(
          to),
      "l"(&map), "r"(barrier), "r"(y), "r"(z)
      : "memory");
}

// For both blocks of a cluster, to the same address and barrier.
__device__ inline void multicast_box(uint32_t to, const CUtensorMap& map, uint32_t barrier, uint64_t policy, int y,
                                     int z) {
#define LOCKSTEP_MULTICAST \
  "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
  asm volatile(
      "{.reg .pred hinted; setp.ne.b64 hinted, %4, 0;"
      "@hinted " LOCKSTEP_MULTICAST
      ".L2::cache_hint [%0], [%1, {0, %5, %6}], [%2], %3, %4;"
      "@!hinted " LOCKSTEP_MULTICAST " [%0], [%1, {0, %5, %6}], [%2], %3;}" ::"r"(to),
      "l"(&map), "r"(barrier), "h"(uint16_t{3}), "l"(policy), "r"(y), "r"(z)
      : "memory");
#undef LOCKSTEP_MULTICAST
}

__device__ inline int cluster_rank() { return blockIdx.x % 2; }

struct TileCorner {
  int row_tile;
  int token;
  int split;
};

// The tiles of this block, one for each work item of its cluster.
class TileWalk {
 public:
  __device__ explicit TileWalk(const WgmmaPlan& plan) : plan_(plan), item_(halved(blockIdx.x)) {}

  __device__ bool is_live() const { return item_ < plan_.items(); }
  __device__ bool is_last() const { return item_ + halved(gridDim.x) >= plan_.items(); }
  __device__ void advance() { item_ += halved(gridDim.x); }

  // How many tiles are left, with this one.
  __device__ int count() const { return ceil_div(plan_.items() - item_, halved(gridDim.x)); }

  // Of the tile so many further on. Neighbouring items take the same weights, which so come from memory once.
  __device__ TileCorner corner(int ahead = 0) const {
    const WgmmaTile& tile = plan_.tile;
    const int item = min(item_ + ahead * halved(gridDim.x), plan_.items() - 1);
    const uint32_t first = item / uint32_t(plan_.band_items * plan_.row_items) * plan_.band_items;
    const uint32_t width = min(plan_.band_items, plan_.token_items - first);
    const uint32_t within = item - first * plan_.row_items;
    const uint32_t row_item = within / width;
    const int row = row_item / plan_.splits;
    const int token = first + within % width;
    return {(tile.sharing == Sharing::kInputs ? 2 * row + cluster_rank() : row) * tile.groups * kGroupRowTiles,
            (tile.sharing == Sharing::kWeights ? 2 * token + cluster_rank() : token) * tile.tokens,
            int(row_item % plan_.splits)};
  }

 private:
  __device__ int halved(int blocks) const { return plan_.tile.cluster() == 2 ? blocks >> 1 : blocks; }

  const WgmmaPlan& plan_;
  int item_;
};

// The same for a consumer warp. The tensor cores idle while it divides, so its lanes find 32 corners at once.
class TileCorners {
 public:
  __device__ explicit TileCorners(const WgmmaPlan& plan) : walk_(plan) {}

  __device__ int count() const { return __shfl_sync(kFullWarp, walk_.count(), 0); }

  // Called for one index after another.
  __device__ TileCorner at(int index) {
    if (index % 32 == 0) {
      const TileCorner own = walk_.corner(index + threadIdx.x % 32);
      row_tile_and_split_ = own.row_tile * kMaxKParts + own.split;
      token_ = own.token;
    }
    const uint32_t both = __shfl_sync(kFullWarp, row_tile_and_split_, index);
    return {int(both / kMaxKParts), __shfl_sync(kFullWarp, token_, index), int(both % kMaxKParts)};
  }

 private:
  const TileWalk walk_;
  uint32_t row_tile_and_split_;
  int token_;
};

// A stage's three barriers, from the first.
inline constexpr int kInputsFull = 8 * kMaxStages;
inline constexpr int kEmpty = 16 * kMaxStages;

__device__ inline uint32_t first_barrier(const WgmmaPlan& plan, uint32_t shared) {
  return shared + plan.shared_bytes - kRingBarrierBytes;
}

// Called by the whole block. The lanes of one warp would initialise their barriers one after another.
__device__ inline void initialize_ring(const WgmmaPlan& plan, uint32_t shared, int warp) {
  if (threadIdx.x % 32 == 0) {
#pragma unroll 1
    for (int stage = warp; stage < plan.stages; stage += blockDim.x / 32) {
      const uint32_t first = first_barrier(plan, shared) + 8 * stage;
      barrier_init(first, 1);
      barrier_init(first + kInputsFull, 1);
      barrier_init(first + kEmpty, 4 * plan.tile.groups * plan.tile.cluster());
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_async_proxy();
  }
  __syncthreads();
  if (plan.tile.cluster() > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// A consumer warp's place in the ring. The tensor cores may idle while it finds its next stage, so its constants pass
// through shuffles, which keep ptxas from computing them again from the arguments each time.
class ConsumerCursor {
 public:
  // place() starts each round at `first_place`, and grows by `step` from stage to stage.
  __device__ ConsumerCursor(const WgmmaPlan& plan, uint32_t shared, uint32_t first_place, int step)
      : first_barrier_(held(first_barrier(plan, shared))),
        last_barrier_(held(first_barrier_ + 8 * (plan.stages - 1))),
        first_place_(held(first_place)),
        step_(held(step)),
        to_empty_(__shfl_sync(kFullWarp, distance_to_empty(plan), threadIdx.x)),
        barrier_(first_barrier_),
        place_(first_place_) {}

  __device__ static uint32_t held(uint32_t value) { return __shfl_sync(kFullWarp, value, 0); }

  __device__ uint32_t place() const { return place_; }

  // Does not wait. Ask early, and the answer is there when wait_unless needs it.
  __device__ bool is_full() const {
    uint32_t both;
    asm volatile(
        "{.reg .pred weights, inputs; mbarrier.test_wait.parity.shared::cta.b64 weights, [%1], %2;"
        "mbarrier.test_wait.parity.shared::cta.b64 inputs, [%1 + %3], %2;"
        "and.pred weights, weights, inputs; selp.b32 %0, 1, 0, weights;}"
        : "=r"(both)
        : "r"(barrier_), "r"(parity_), "n"(kInputsFull)
        : "memory");
    return both != 0;
  }
  __device__ void wait_unless(bool was_full) const {
    if (was_full) return;
    barrier_wait(barrier_, parity_);
    barrier_wait(barrier_ + kInputsFull, parity_);
  }

  // Goes to the next stage, and returns what release() needs to leave this one.
  __device__ uint32_t advance() {
    const uint32_t left = barrier_;
    const bool wraps = barrier_ == last_barrier_;
    barrier_ = wraps ? first_barrier_ : barrier_ + 8;
    place_ = wraps ? first_place_ : place_ + step_;
    parity_ ^= wraps ? 1 : 0;
    return left;
  }
  __device__ void release(uint32_t stage) const {
    if (to_empty_ == 0) return;
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(stage + to_empty_) : "memory");
  }

 private:
  // Lane r arrives in block r of the cluster, and other lanes nowhere.
  __device__ uint32_t distance_to_empty(const WgmmaPlan& plan) const {
    const int lane = threadIdx.x % 32;
    return lane < plan.tile.cluster() ? address_in_block(first_barrier_ + kEmpty, lane) - first_barrier_ : 0;
  }

  uint32_t first_barrier_;
  uint32_t last_barrier_;
  uint32_t first_place_;
  uint32_t step_;
  uint32_t to_empty_;
  uint32_t barrier_;
  uint32_t place_;
  uint32_t parity_ = 0;
};

// A producer thread's place in the ring.
class ProducerCursor {
 public:
  __device__ ProducerCursor(const WgmmaPlan& plan, uint32_t shared, int stage = 0, uint32_t parity = 0)
      : plan_(plan), shared_(shared), stage_(stage), parity_(parity) {}

  __device__ uint32_t inputs() const { return shared_ + stage_ * plan_.stage_bytes; }
  __device__ uint32_t weights() const { return inputs() + plan_.input_stage_bytes; }
  __device__ uint32_t weights_full() const { return first_barrier(plan_, shared_) + 8 * stage_; }
  __device__ uint32_t inputs_full() const { return weights_full() + kInputsFull; }

  __device__ void wait_for_weights() const { barrier_wait(weights_full(), parity_); }
  __device__ void wait_until_empty() const { barrier_wait(weights_full() + kEmpty, parity_ ^ 1); }

  __device__ void advance() {
    const bool wraps = stage_ + 1 == plan_.stages;
    stage_ = wraps ? 0 : stage_ + 1;
    parity_ ^= wraps ? 1 : 0;
  }

 private:
  const WgmmaPlan& plan_;
  uint32_t shared_;
  int stage_;
  uint32_t parity_;
};

// Loads an operand's stage, which is [k-slice][row]. If it `is_shared`, this block loads one half for both: half of the
// slices where there are several, and otherwise half of the rows.
template <int kSlices>
__device__ void load_operand(uint32_t to, int bytes, const CUtensorMap& map, uint32_t barrier, uint64_t policy,
                             bool is_shared, int first_row, int rows, int first_slice) {
  barrier_expect(barrier, bytes);
  if (!is_shared) return load_box(to, map, barrier, policy, first_row, first_slice);
  const int rank = cluster_rank();
  multicast_box(to + rank * (bytes >> 1), map, barrier, policy, first_row + (kSlices > 1 ? 0 : rank * (rows >> 1)),
                first_slice + rank * (kSlices / 2));
}

// Weights depend on no kernel, so this never waits for one.
template <int kSlices>
__device__ void produce_weights(const WgmmaArgs& args, uint32_t shared) {
  const WgmmaPlan& plan = args.plan;
  const uint64_t policy = plan.reads_once ? l2_policy(true) : 0;
  ProducerCursor ring(plan, shared);
  // Trails by the stages in flight. At first it names unused barriers, which pass a wait for parity 1.
  ProducerCursor oldest(plan, shared, plan.stages - plan.in_flight, 1);
  for (TileWalk walk(plan); walk.is_live(); walk.advance()) {
    const TileCorner corner = walk.corner();
    const int end = (corner.split + 1) * plan.slices;
#pragma unroll 1
    for (int slice = end - plan.slices; slice < end; slice += kSlices, ring.advance(), oldest.advance()) {
      oldest.wait_for_weights();
      ring.wait_until_empty();
      load_operand<kSlices>(ring.weights(), plan.weight_stage_bytes, args.weights, ring.weights_full(), policy,
                            plan.tile.sharing == Sharing::kWeights, corner.row_tile, plan.tile.groups * kGroupRowTiles,
                            slice);
    }
  }
  if (plan.tile.cluster() == 1) return;
    // A block must not end while the other may still arrive at its barriers.
#pragma unroll 1
  for (int stage = 0; stage < plan.stages; ++stage, ring.advance()) ring.wait_until_empty();
}

template <int kSlices>
__device__ void produce_inputs(const WgmmaArgs& args, uint32_t shared) {
  const WgmmaPlan& plan = args.plan;
  ProducerCursor ring(plan, shared);
  TileWalk walk(plan);
  TileCorner corner = walk.corner();
  prefetch_tensor_map(args.inputs);
  if (!args.runs_beside) wait_for_previous_kernel();
  if (plan.lead_stages < 0) allow_next_kernel();
  while (true) {
    const int end = (corner.split + 1) * plan.slices;
    const int lead_from = walk.is_last() ? end - kSlices * (plan.lead_stages + 1) : end;
#pragma unroll 1
    for (int slice = end - plan.slices; slice < end; slice += kSlices, ring.advance()) {
      ring.wait_until_empty();
      load_operand<kSlices>(ring.inputs(), plan.input_stage_bytes, args.inputs, ring.inputs_full(), 0,
                            plan.tile.sharing == Sharing::kInputs, corner.token, plan.tile.tokens, slice);
      if (slice >= lead_from) allow_next_kernel();
    }
    walk.advance();
    if (!walk.is_live()) break;
    corner = walk.corner();
  }
}

}  // namespace lockstep::cuda
