// A chain of products for few tokens, at the speed of memory. Each warp runs one segment of one row tile through
// mma.sync. Separate launches would idle memory between products, and may put two blocks on one multiprocessor.
#include "backend/cuda/kernels/chain_ring.cuh"
#include "backend/cuda/kernels/fragment_end.cuh"
#include "backend/cuda/kernels/slabs.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kAllConsumers = 1;
constexpr int kLinkConsumers = 2;

__device__ void trace(const ChainLink& args, int slot) {  // TUNING
  if (args.trace == nullptr || threadIdx.x != 0) return;
  uint64_t now;
  uint32_t sm;
  asm volatile("mov.u64 %0, %%globaltimer; mov.u32 %1, %%smid;" : "=l"(now), "=r"(sm));
  args.trace[blockIdx.x * 8 + slot] = now;
  if (slot == 0) args.trace[blockIdx.x * 8 + 7] = sm;
}

// All blocks are resident, unless MPS has given their multiprocessors to another such kernel; then this gives up.
__device__ void meet_other_blocks(int32_t* counter, int meeting, int meetings) {
  constexpr int kMostPolls = 1 << 25;
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
  uint32_t arrived;
  int polls = 0;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(arrived) : "l"(counter) : "memory");
    if (++polls == kMostPolls) __trap();
  } while (arrived < meeting * gridDim.x);
  // The last block to leave the last meeting wraps the counter to zero.
  if (meeting == meetings) {
    asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(counter), "r"((meetings + 1) * gridDim.x - 1) : "memory");
  }
}

// One warp's part in one link.
class LinkWarp {
 public:
  __device__ LinkWarp(const ChainArgs& args, const ChainLink& link, uint8_t* shared, RingCursor& cursor, int warp)
      : args_(args),
        link_(link),
        plan_(link.plan),
        shared_(shared),
        cursor_(cursor),
        warp_(warp),
        warps_(plan_.block_row_tiles * link.shape.segments),
        block_tile_(warp / link.shape.segments),
        segment_(warp - block_tile_ * link.shape.segments) {}

  __device__ FragmentEnd end_of(int item) const {
    return {link_, 0, min(item * plan_.block_row_tiles + block_tile_, link_.shape.row_tiles - 1), lane_};
  }

  __device__ void run(FragmentEnd end) {
    int item = first_item(link_);
    if (item >= plan_.items) return;
    if (warp_ >= warps_) return skip_stages(item);
    request_chunk(0, 0);
    if (link_.finish == Finish::kAddToStream) end.load_stream(link_);
    for (int token = warp_; token < link_.tokens; token += warps_) {
      const float scale = token_scale(link_.token_scales, token, lane_);
      if (lane_ == 0) header().token_scales[token] = scale;
    }
    for (bool has_inputs = false;;) {
      float sums[4] = {};
      multiply(sums, has_inputs);
      trace(link_, 3);
      finish(end, sums, item);
      item += gridDim.x;
      if (item >= plan_.items) return;
      sync_threads(kLinkConsumers, 32 * warps_);
      has_inputs = plan_.steps <= 2 * plan_.chunk_steps;
      if (!has_inputs) request_chunk(0, 0);
      end = end_of(item);
      if (link_.finish == Finish::kAddToStream) end.load_stream(link_);
    }
  }

 private:
  __device__ ChainHeader& header() const { return *reinterpret_cast<ChainHeader*>(shared_); }
  __device__ int chunk_columns() const { return plan_.chunk_steps * plan_.stage_slabs * kSlabCols; }

  // A chunk is [token][segment][columns].
  __device__ uint32_t chunk_row(int buffer, int token) const {
    return shared_address(shared_) + kChainHeaderBytes + kChainSumBytes + buffer * args_.memory.chunk_bytes +
           token * (2 * link_.shape.segments * chunk_columns() + kChunkRowPadding) + 2 * segment_ * chunk_columns();
  }

  __device__ void skip_stages(int item) {
    for (; item < plan_.items; item += gridDim.x) {
      for (int step = 0; step < plan_.steps; ++step) cursor_.advance(plan_.stage_bytes);
    }
  }

  // An odd segment ends in zeros, as its weights do; they change no sum.
  __device__ void request_chunk(int buffer, int first_step) const {
    const int first = first_step * plan_.stage_slabs * kSlabCols;
    const int columns = min(chunk_columns(), (plan_.steps - first_step) * plan_.stage_slabs * kSlabCols);
#pragma unroll 1
    for (int column = 8 * (32 * block_tile_ + lane_); column < columns; column += 256 * plan_.block_row_tiles) {
      const bool live = first + column < link_.segment_columns;
      const Bf16* from = link_.in + (live ? segment_ * link_.segment_columns + first + column : 0);
#pragma unroll 1
      for (int token = 0; token < link_.tokens; ++token) {
        async_copy(chunk_row(buffer, token) + 2 * column, from + token * link_.in_stride, live);
      }
    }
    commit_async_copies();
  }

  __device__ void multiply(float (&sums)[4], bool has_inputs) {
#pragma unroll 1
    for (int step = 0, buffer = 0; step < plan_.steps; step += plan_.chunk_steps, buffer ^= 1) {
      if (!has_inputs) {
        wait_for_async_copies();
        sync_threads(kLinkConsumers, 32 * warps_);
        if (step == 0) trace(link_, 2);
        if (step + plan_.chunk_steps < plan_.steps) request_chunk(buffer ^ 1, step + plan_.chunk_steps);
      }
      // Lanes past the last token read it again; their sums are dropped.
      const uint32_t inputs = chunk_row(buffer, min(lane_ % 8, link_.tokens - 1)) + lane_ / 8 * 16;
      const int steps = min(plan_.chunk_steps, plan_.steps - step);
      visit_slab(link_.shape.packing, [&]<class Slab>(Slab) { multiply_chunk<Slab>(inputs, steps, sums); });
    }
  }

  template <class Slab>
  __device__ void multiply_chunk(uint32_t inputs, int steps, float (&sums)[4]) {
    constexpr int kSlabs = narrow_stage_slabs(Slab::kPacking);
    const uint8_t* own = shared_ + args_.memory.ring_offset() + warp_ * kSlabs * Slab::kBytes;
    // The first warp also arrives for those that sit this link out.
    const int arrivals = warp_ == 0 ? 1 + kNarrowWarps - warps_ : 1;
    const int stage_bytes = plan_.stage_bytes;
    Slab slabs[kSlabs];
    const auto load = [&](int s) {
      if (s == 0) {
        cursor_.advance(stage_bytes);
        barrier_wait(cursor_.full(cursor_.stage()), cursor_.parity(cursor_.stage()));
      }
      slabs[s].load(own + cursor_.offset() + s * Slab::kBytes, lane_);
      if (s < kSlabs - 1) return;
      __syncwarp();
      if (lane_ == 0) barrier_arrive(cursor_.empty(cursor_.stage()), arrivals);
    };
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) load(s);
    // Each slab's registers are filled again while the other's are in use.
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
#pragma unroll
      for (int s = 0; s < kSlabs; ++s, inputs += 2 * kSlabCols) {
        slabs[s].multiply(inputs, sums);
        load(s);
      }
    }
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) slabs[s].multiply(inputs + s * 2 * kSlabCols, sums);
  }

  __device__ void finish(const FragmentEnd& end, const float (&sums)[4], int item) const {
    float4* partials = reinterpret_cast<float4*>(shared_ + kChainHeaderBytes) + threadIdx.x;
    float4 total = {sums[0], sums[1], sums[2], sums[3]};
    if (link_.shape.segments > 1) {
      *partials = total;
      sync_threads(kLinkConsumers, 32 * warps_);
    }
    if (segment_ > 0 || item * plan_.block_row_tiles + block_tile_ >= link_.shape.row_tiles) return;
#pragma unroll
    for (int s = 1; s < kMaxSegments; ++s) {
      if (s < link_.shape.segments) total = total + partials[32 * s];
    }
    end.write(link_, {total.x, total.y, total.z, total.w}, 0, link_.tokens, header().token_scales);
  }

  const ChainArgs& args_;
  const ChainLink& link_;
  const LinkPlan& plan_;
  uint8_t* const shared_;
  RingCursor& cursor_;
  const int warp_;
  const int warps_;
  const int block_tile_;
  const int segment_;
  const int lane_ = threadIdx.x % 32;
};

// With so few registers, a block fits beside one of attention or the delta rule.
__global__ void __maxnreg__(64) product_chain(const __grid_constant__ ChainArgs args) {
  extern __shared__ __align__(128) uint8_t shared[];
  auto& header = *reinterpret_cast<ChainHeader*>(shared);
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  if (threadIdx.x < kChainStages) {
    barrier_init(shared_address(&header.full[threadIdx.x]), 1);
    barrier_init(shared_address(&header.empty[threadIdx.x]), kNarrowWarps);
    fence_async_proxy();
  }
  if (threadIdx.x == 32 * kNarrowWarps) prefetch_tensor_map(args.links[0].weights);
  __syncthreads();
  if (warp == kNarrowWarps) {
    if (threadIdx.x % 32 == 0) stream_weights(args, header, shared_address(shared) + args.memory.ring_offset());
    return;
  }

  RingCursor cursor(header, args.memory.ring_bytes);
#pragma unroll 1
  for (int number = 0; number < args.link_count; ++number) {
    const ChainLink& link = args.links[number];
    trace(link, 0);
    if (number > 0) sync_threads(kAllConsumers, 32 * kNarrowWarps);
    // The last warp has the least to do.
    if (link.meeting > 0 && threadIdx.x == 32 * (kNarrowWarps - 1)) meet_other_blocks(args.counter, link.meeting, args.meetings);
    LinkWarp part(args, link, shared, cursor, warp);
    const FragmentEnd end = part.end_of(first_item(link));
    if (number == 0) wait_for_previous_kernel();
    if (link.meeting > 0) sync_threads(kAllConsumers, 32 * kNarrowWarps);
    leave_stamp(link.stamp);
    trace(link, 1);
    if (number + 1 == args.link_count) allow_next_kernel();
    part.run(end);
    trace(link, 4);
  }
}

}  // namespace

Kernel<ChainArgs> chain_kernel() { return product_chain; }

}  // namespace lockstep::cuda
