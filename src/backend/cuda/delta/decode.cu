// The gated delta rule for a short run. A block takes one value head, and sums in the chunks of 16 tokens of chunk.cuh,
// which are fixed by position. It starts from the last chunk boundary, recomputes the open chunk from the tokens in the
// slot's ring, and so gives a token the bits that prefill gives it.
//
// The warps have three roles, and meet at a barrier between the columns:
//   solve warp    request the state; decays   | solve matrix          |
//   ring warp     old k and v; new v          | mix matrix            | new q and k to the slot
//   state warps   convolve the new q and k    | K S, Q S; convolve v  | U and O; norm and gate; absorb
// With the state in shared memory, four blocks fit an SM, which keeps memory busy while some of them compute.
#include "backend/cuda/delta/inputs.cuh"
#include "backend/cuda/delta/outputs.cuh"
#include "backend/cuda/delta/state.cuh"
#include "backend/cuda/delta/triangles.cuh"
#include "backend/cuda/runtime/named_barriers.cuh"
#include "backend/cuda/runtime/stage_fill.cuh"

namespace lockstep::cuda {
namespace {

// Named barriers.
constexpr int kAllWarps = 0;
constexpr int kAllStateWarps = 1;

template <bool kPerChannel>
struct DecodeShared {
  StatePlane state;
  PreparedChunk<kPerChannel> chunk;
  union {
    ValueWindow<kDeltaHeadSize> values;
    StagedOutputs outputs[2];
  };
  alignas(16) typename DecayedProducts<kPerChannel>::Workspace products;
  float betas[kDeltaChunk];
  uint64_t state_loaded;
};

// What the roles have in common. A state warp has kTiles tiles of 16 value columns. Plain decoding, kOneToken,
// has one new token and that in its first chunk. Its code has no loops, and so needs fewer registers and instructions.
template <bool kPerChannel, int kTiles, bool kOneToken>
class DecodeBlock {
 public:
  static constexpr int kStateWarps = kHeadTiles / kTiles;
  static constexpr int kThreads = 32 * (2 + kStateWarps);

  __device__ DecodeBlock(const DeltaHead<kPerChannel>& head, DecodeShared<kPerChannel>& shared)
      : head(head), shared(shared), products(shared.products) {}

  __device__ void wait_for_rows() const {
    if (head.args.start != DecodeStart::kBesideScan) wait_for_previous_kernel();
  }
  __device__ static void meet() { sync_warps(kAllWarps, kThreads); }
  // The first meeting of a chunk. For KDA, the state warps then multiply its decays.
  __device__ static void wait_for_chunk() {
    meet();
    if constexpr (kPerChannel) meet();
  }

  // Moves on to the run's next chunk, if it has one, once all warps are done with this one.
  __device__ bool advance(int& chunk) const {
    chunk += kDeltaChunk;
    if (kOneToken || chunk >= head.run.end) return false;
    meet();
    return true;
  }
  __device__ int first_fresh(int chunk) const { return kOneToken ? head.run.position : max(chunk, head.run.position); }
  __device__ int end_of(int chunk) const { return kOneToken ? head.run.end : min(chunk + kDeltaChunk, head.run.end); }
  __device__ bool absorbs(int chunk) const {
    return chunk + kDeltaChunk <= head.run.new_boundary || chunk + kDeltaChunk < head.run.end;
  }

  const DeltaHead<kPerChannel>& head;
  DecodeShared<kPerChannel>& shared;
  const DecayedProducts<kPerChannel> products;
  const int lane = threadIdx.x % 32;
};

template <bool kPerChannel, int kTiles, bool kOneToken>
class SolveWarp {
 public:
  using Block = DecodeBlock<kPerChannel, kTiles, kOneToken>;

  __device__ explicit SolveWarp(const Block& block) : block_(block), head_(block.head), shared_(block.shared) {}

  __device__ void run() const {
    const DeltaArgs& args = head_.args;
    int chunk = head_.run.old_boundary;
    ScalarInputs<kPerChannel> scalars(head_);
    if (block_.lane < kFillingLanes) request_state();
    __syncwarp();
    // If all blocks are already resident, the next GEMV cannot take an SM from one, so let it queue at once.
    if (args.start != DecodeStart::kAfterGemm) allow_next_kernel();
    block_.wait_for_rows();
    scalars.load(chunk);
    leave_stamp(args.stamp);
    allow_next_kernel();
    while (true) {
      scalars.write_betas(shared_.betas);
      if constexpr (!kPerChannel) block_.products.multiply_decays(scalars.decay(), shared_.chunk.terms.decays);
      Block::wait_for_chunk();
      TileSums sums;
      block_.products.template gather<true>(shared_.chunk.rows, sums);
      shared_.chunk.terms.solve[block_.lane] = solve_matrix(sums, shared_.betas);
      Block::meet();
      scalars.keep();
      if (!block_.advance(chunk)) break;
      scalars.load(chunk);
    }
    // The next kernel waits for this one alone, so this one must not end before a scan beside it.
    if (blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y) wait_for_previous_kernel();
  }

 private:
  __device__ void request_state() const {
    const uint32_t loaded = shared_address(&shared_.state_loaded);
    if (block_.lane == 0) barrier_init(loaded, 1);
    fence_async_proxy();
    if (head_.run.old_boundary == 0) {
      if (block_.lane == 0) barrier_arrive(loaded);
      return;
    }
    begin_fill(loaded, sizeof(StatePlane));
    fill_bytes_once(shared_address(shared_.state), head_.slot().rounded, sizeof(StatePlane), loaded);
    end_fill(loaded);
    prefetch_to_l2(head_.slot().scalars, sizeof(head_.slot().scalars));
    if (block_.absorbs(head_.run.old_boundary)) prefetch_to_l2(head_.slot().remainders, sizeof(StatePlane));
  }

  const Block& block_;
  const DeltaHead<kPerChannel>& head_;
  DecodeShared<kPerChannel>& shared_;
};

// A lane has 16 bytes of a row: in the ring, of k or v, and among the recent rows, of q or k.
template <bool kPerChannel, int kTiles, bool kOneToken>
class RingWarp {
 public:
  using Block = DecodeBlock<kPerChannel, kTiles, kOneToken>;

  __device__ explicit RingWarp(const Block& block) : block_(block), head_(block.head), shared_(block.shared) {}

  __device__ void run() const {
    int chunk = head_.run.old_boundary;
    const RecentColumn recent = recent_column(head_, half_, column_);
    request_old(chunk);
    block_.wait_for_rows();
    request_fresh(chunk);
    const uint4 last_row = recent.load_fresh<uint4>(head_.run.end - 1);
    while (true) {
      wait_for_async_copies();
      Block::wait_for_chunk();
      TileSums sums;
      block_.products.template gather<false>(shared_.chunk.rows, sums);
      shared_.chunk.terms.mix[block_.lane] = mix_matrix(sums);
#pragma unroll 1
      for (int position = max(chunk, head_.first_kept()) + half_; position < block_.end_of(chunk); position += 2) {
        values_.keep(position, *reinterpret_cast<const uint4*>(in_window(chunk, position)));
        if (kOneToken) break;
      }
      __syncwarp();
      Block::meet();
      if (!block_.advance(chunk)) break;
      request_old(chunk);
      request_fresh(chunk);
    }
    keep_recent(recent, last_row);
  }

 private:
  __device__ Bf16* in_window(int chunk, int position) const {
    return &shared_.values[position - chunk + kEarlierRows][column_];
  }

  // Rows without a token become zeros.
  __device__ void request_old(int chunk) const {
    constexpr int kRowBytes = sizeof(shared_.values[0]);
    static_assert(kRowBytes == sizeof(shared_.chunk.rows.keys[0]));
    const uint32_t to = shared_address(half_ == 0 ? &shared_.chunk.rows.keys[0][column_] : in_window(0, 0));
    const int old = head_.run.position - chunk;
    const int live = head_.run.end - chunk;
    // A chunk starts at a multiple of 8 rows, so each half of it is contiguous in the ring.
    static_assert(kDeltaRingRows % 8 == 0);
    constexpr int kRingWidth = sizeof(head_.slot().ring[0]) / sizeof(Bf16);
    const auto copy_rows = [&](int first, int count) {
      const Bf16* from = values_.in_ring(chunk + kDeltaRingRows + first) + (half_ - 1) * kDeltaHeadSize;
      asm("" : "+l"(from));  // or each row's address is computed from the start
#pragma unroll
      for (int row = first; row < first + count; ++row) {
        const bool copies = row < 0 ? half_ == 1 && row < old : row < old || row >= live;
        async_copy_if(copies, to + row * kRowBytes, from + (row - first) * kRingWidth, row < 0 ? chunk > 0 : row < old);
      }
    };
    copy_rows(-kEarlierRows, kEarlierRows);
    copy_rows(0, 8);
    copy_rows(8, 8);
  }

  __device__ void request_fresh(int chunk) const {
    const int first = kOneToken ? head_.run.position : max(chunk - kEarlierRows, head_.run.position);
#pragma unroll 1
    for (int position = first + half_; position < block_.end_of(chunk); position += 2) {
      async_copy(shared_address(in_window(chunk, position)), values_.in_step(position));
      if (kOneToken) break;
    }
    commit_async_copies();
    __syncwarp();
  }

  // Only now have all the old ones been read.
  __device__ void keep_recent(const RecentColumn& recent, uint4 last_row) const {
    const int first = max(head_.run.position, head_.run.end - kDeltaRecentRows);
    recent.keep(head_.run.end - 1, last_row);
#pragma unroll 1
    for (int last = head_.run.end - 2; !kOneToken && last >= first; last -= 4) {
      uint4 rows[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) rows[i] = recent.load_fresh<uint4>(max(last - i, first));
#pragma unroll
      for (int i = 0; i < 4; ++i) recent.keep(max(last - i, first), rows[i]);
    }
  }

  const Block& block_;
  const DeltaHead<kPerChannel>& head_;
  DecodeShared<kPerChannel>& shared_;
  const int half_ = block_.lane / 16;
  const int column_ = block_.lane % 16 * 8;
  const RingColumn<kPerChannel> values_ = value_column(head_, column_);
};

template <bool kPerChannel, int kTiles, bool kOneToken>
class StateWarp {
 public:
  using Block = DecodeBlock<kPerChannel, kTiles, kOneToken>;

  __device__ StateWarp(const Block& block, int warp)
      : block_(block), head_(block.head), shared_(block.shared), warp_(warp) {}

  __device__ void run() const {
    const DeltaRun& run = head_.run;
    int chunk = run.old_boundary;
    if (chunk == 0) clear_state();
    ValueConvolution convolutions[kTiles];
    ChannelInputs<kPerChannel, kTiles> channels(head_, first_tile());
    const auto begin = [&] {
#pragma unroll
      for (int i = 0; i < kTiles; ++i) convolutions[i].load_taps(head_, first_tile() + i);
      channels.load(chunk);
    };
    if (kOneToken && warp_ < 2) {
      convolve_one(begin);
    } else {
      block_.wait_for_rows();
      if (!kOneToken) convolve_many(chunk);
      begin();
    }
    while (true) {
      Block::meet();
      if constexpr (kPerChannel) {
        channels.multiply(block_.products, shared_.chunk);
        Block::meet();
        channels.keep();
      }
      apply(chunk, convolutions);
      if (!block_.advance(chunk)) break;
      convolve_many(chunk);
      begin();
    }
  }

 private:
  using Outputs = DeltaOutputs<kPerChannel, 1>;

  __device__ int first_tile() const { return warp_ * kTiles; }
  __device__ int part() const { return warp_ % 2; }

  __device__ void clear_state() const {
#pragma unroll
    for (int i = 0; i < kTiles * kHeadTiles; ++i)
      shared_.state[first_tile() + i / kHeadTiles][i % kHeadTiles][block_.lane] = {};
  }

  // The other rows of q stay unspecified, as each serves only its own token's output.
  __device__ void place_row(int position, uint2 row) const {
    HeadRows& rows = part() == kKeyPart ? shared_.chunk.rows.keys : shared_.chunk.rows.queries;
    reinterpret_cast<uint2*>(rows[position & (kDeltaChunk - 1)])[block_.lane] = row;
    if (part() == kKeyPart && head_.keeps(position))
      reinterpret_cast<uint2*>(kept_key(head_, position))[block_.lane] = row;
  }

  // Plain decoding, which has all but one of its loads ahead of the wait.
  template <class Meanwhile>
  __device__ void convolve_one(Meanwhile meanwhile) const {
    const int position = head_.run.position;
    const RowConvolution convolution(head_, part());
    const RecentColumn column = recent_column(head_, part(), 4 * block_.lane);
    uint2 inputs[kConvTaps];
#pragma unroll
    for (int i = 0; i < kEarlierRows; ++i) inputs[i] = column.load_old<uint2>(position - kEarlierRows + i);
    const Bf16* fresh = column.in_step(position);
    // This use also keeps the compiler from computing the address after the wait.
    asm volatile("prefetch.global.L2 [%0];" ::"l"(fresh));
    block_.wait_for_rows();
    inputs[kEarlierRows] = __ldcg(reinterpret_cast<const uint2*>(fresh));
    meanwhile();
    place_row(position, convolution.apply(inputs));
  }

  // Pairs of warps take four tokens at a time, one for q and one for k.
  __device__ void convolve_many(int chunk) const {
    const int end = block_.end_of(chunk);
#pragma unroll 1
    for (int first = block_.first_fresh(chunk) + warp_ / 2 * 4; first < end; first += Block::kStateWarps / 2 * 4) {
      const RowConvolution convolution(head_, part());
      const RecentColumn column = recent_column(head_, part(), 4 * block_.lane);
      uint2 inputs[kEarlierRows + 4];
#pragma unroll
      for (int i = 0; i < kEarlierRows + 4; ++i) inputs[i] = column.load<uint2>(first - kEarlierRows + i);
      uint2 rows[4];
      convolution.apply(inputs, rows);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < end) place_row(first + i, rows[i]);
      }
    }
  }

  __device__ void apply(int chunk, const ValueConvolution (&convolutions)[kTiles]) const {
    // The warps finish the step's tokens in turn, from the last warp down, which has the least other work.
    int position = block_.first_fresh(chunk) + Block::kStateWarps - 1 - warp_;
    const int end = block_.end_of(chunk);
    Outputs outputs(head_);
    typename Outputs::Values gates;
    if (position < end) {
      outputs.load_weights();
      gates = outputs.load_gates(position);
    }
    ChunkStep<kPerChannel> steps[kTiles];
    recall(convolutions, steps);
    Block::meet();
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      uint2 halves[2];
      steps[i].solve(shared_.chunk.terms);
      steps[i].mix(shared_.chunk.terms);
      steps[i].round_outputs(halves);
#pragma unroll
      for (int half = 0; half < 2; ++half) *staged_place(shared_.outputs[half], first_tile() + i) = halves[half];
    }
    sync_warps(kAllStateWarps, 32 * Block::kStateWarps);
#pragma unroll 1
    while (position < end) {
      const int next = position + Block::kStateWarps;
      const auto next_gates = kOneToken ? gates : outputs.load_gates(next);
      outputs.store(position, outputs.finish(shared_.outputs[position >> 3 & 1][position & 7], gates));
      if (kOneToken) break;
      gates = next_gates;
      position = next;
    }
    if (block_.absorbs(chunk)) absorb(chunk, steps);
  }

  __device__ void recall(const ValueConvolution (&convolutions)[kTiles],
                         ChunkStep<kPerChannel> (&steps)[kTiles]) const {
    barrier_wait(shared_address(&shared_.state_loaded), 0);
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      uint32_t keys[4];
      uint32_t queries[4];
      load_tile(keys, shared_.chunk.rows.keys, tile);
      load_tile(queries, shared_.chunk.rows.queries, tile);
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        const uint4 state = shared_.state[first_tile() + i][tile][block_.lane];
        steps[i].recall({state.x, state.y, state.z, state.w}, keys, queries);
      }
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      TileSums values;
      convolutions[i].apply(shared_.values, 16 * (first_tile() + i), values);
      steps[i].subtract_from(shared_.chunk.terms, values);
    }
  }

  // A state that a draft may take back stays in shared memory. Nothing is absorbed into it, so it needs no remainders.
  __device__ void absorb(int chunk, const ChunkStep<kPerChannel> (&steps)[kTiles]) const {
    constexpr int kAtOnce = 4 / kTiles;
    const auto place = [&](StatePlane& plane, int i, int tile) { return &plane[first_tile() + i][tile][block_.lane]; };
    SlotHead<kPerChannel>& slot = head_.slot();
    const bool is_final = chunk + kDeltaChunk <= head_.run.new_boundary;
    uint4 next[kTiles * kAtOnce];
    const auto load = [&](int first) {
#pragma unroll
      for (int n = 0; n < kTiles * kAtOnce; ++n) {
        const uint4* from = place(slot.remainders, n % kTiles, first + n / kTiles);
        next[n] = chunk > 0 && first < kHeadTiles ? __ldcs(from) : uint4{};
      }
      __syncwarp();  // keeps the compiler from putting the loads off until they are needed
    };
    load(0);
    uint32_t updates[kTiles][4];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) steps[i].absorbed_updates(shared_.chunk.terms, updates[i]);
#pragma unroll 1
    for (int first = 0; first < kHeadTiles; first += kAtOnce) {
      uint4 remainders[kTiles * kAtOnce];
#pragma unroll
      for (int n = 0; n < kTiles * kAtOnce; ++n) remainders[n] = next[n];
      load(first + kAtOnce);
#pragma unroll
      for (int n = 0; n < kTiles * kAtOnce; ++n) {
        const int i = n % kTiles;
        const int tile = first + n / kTiles;
        uint4& rounded = *place(shared_.state, i, tile);
        TileSums state;
        StoredTile{rounded, remainders[n]}.expand(state);
        add_grain(state);
        decay_state(shared_.chunk.terms, tile, state);
        uint32_t keys[4];
        load_matrices_transposed(keys, left_operand_address(shared_.chunk.absorbed_keys(), 16 * tile));
        multiply_tiles(state, updates[i], keys);
        const StoredTile stored = StoredTile::of(state);
        rounded = stored.rounded;
        store_if(is_final, place(slot.rounded, i, tile), stored.rounded);
        store_if(is_final, place(slot.remainders, i, tile), stored.remainders);
      }
    }
  }

  // Without a branch, which would keep the tiles' work from overlapping.
  __device__ static void store_if(bool stores, uint4* to, uint4 value) {
    asm volatile(
        "{.reg .pred stores; setp.ne.b32 stores, %5, 0; @stores st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
        "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(stores ? 1 : 0)
        : "memory");
  }

  const Block& block_;
  const DeltaHead<kPerChannel>& head_;
  DecodeShared<kPerChannel>& shared_;
  const int warp_;
};

template <bool kPerChannel, int kTiles, bool kOneToken>
__device__ void run_roles(const DeltaHead<kPerChannel>& head, DecodeShared<kPerChannel>& shared) {
  const DecodeBlock<kPerChannel, kTiles, kOneToken> block(head, shared);
  const int warp = delta_warp();
  if (warp == 0) return SolveWarp<kPerChannel, kTiles, kOneToken>(block).run();
  if (warp == 1) return RingWarp<kPerChannel, kTiles, kOneToken>(block).run();
  StateWarp<kPerChannel, kTiles, kOneToken>(block, warp - 2).run();
}

// With 80 registers an SM holds four narrow blocks or two wide ones, and a wide one fits beside a fused GEMV. For KDA
// it has shared memory for only three narrow ones.
template <bool kPerChannel, int kTiles>
__global__ void __maxnreg__(kPerChannel&& kTiles == 2 ? 96 : 80) delta_decode(const __grid_constant__ DeltaArgs args) {
  static_assert(sizeof(DecodeShared<kPerChannel>) <= kMixerSharedBytes);
  extern __shared__ __align__(128) uint8_t bytes[];
  auto& shared = *reinterpret_cast<DecodeShared<kPerChannel>*>(bytes);
  const DeltaHead<kPerChannel> head(args, args.runs[blockIdx.y], blockIdx.x);
  if (head.run.end == head.run.position + 1 && head.run.end <= head.run.old_boundary + kDeltaChunk) {
    run_roles<kPerChannel, kTiles, true>(head, shared);
  } else {
    run_roles<kPerChannel, kTiles, false>(head, shared);
  }
}

template <bool kPerChannel, int kTiles>
KernelShape<DeltaArgs> decode_shape() {
  return {delta_decode<kPerChannel, kTiles>, DecodeBlock<kPerChannel, kTiles, true>::kThreads,
          sizeof(DecodeShared<kPerChannel>)};
}

}  // namespace

KernelShape<DeltaArgs> delta_decode_kernel(bool per_channel, bool is_wide) {
  if (per_channel) return is_wide ? decode_shape<true, 1>() : decode_shape<true, 2>();
  return is_wide ? decode_shape<false, 1>() : decode_shape<false, 2>();
}

}  // namespace lockstep::cuda
