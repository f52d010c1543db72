// The gated delta rule. A block takes one value head, and all kernels sum in the chunks of 16 tokens of chunk.cuh,
// which are fixed by position.
//
// delta_decode does a short run alone. It starts from the last chunk boundary, recomputes the open chunk from the
// inputs in the slot's ring, and so gives a token the bits that prefill gives it. For a long run, delta_records
// prepares every chunk in a block of its own and writes it to the workspace as a record; scan.cu then consumes them.
#include "backend/cuda/delta/state.cuh"
#include "backend/cuda/delta/triangles.cuh"

namespace lockstep::cuda {
namespace {

// The last two warps build the triangular matrices, because in decode they have nothing to convolve.
constexpr int kSolveWarp = kDeltaWarps - 1;
constexpr int kMixWarp = kDeltaWarps - 2;

template <bool kPerChannel>
struct ChunkShared {
  PreparedChunk<kPerChannel> chunk;
  InputWindow<kPerChannel> window;
  ConvTaps taps;
  typename DecayedProducts<kPerChannel>::Workspace products;
  float betas[kDeltaChunk];
};

template <bool kPerChannel>
struct DecodeShared : ChunkShared<kPerChannel> {
  StagedOutputs outputs[2];
  PairGates gates[kDeltaWarps];
  float norm_weight[kDeltaHeadSize];
};

// Its constructor reads only constants, so it may come before the wait for the previous kernel.
template <bool kPerChannel>
class ChunkPreparer {
 public:
  __device__ ChunkPreparer(const DeltaHead<kPerChannel>& head, ChunkShared<kPerChannel>& shared)
      : inputs(head, threadIdx.x), shared_(shared), products_(head, shared.products) {
    request_taps(head, shared.taps);
  }

  // Prepares all but the two matrices, for the tokens before `end`, whose inputs are requested. Ends in a barrier.
  __device__ void prepare_rows(int position, int end) {
    const int live = end - position;
    commit_async_copies();
    if (warp == kSolveWarp && lane < live) scalars_ = inputs.load_scalars(position + lane);
    wait_for_async_copies();
    __syncthreads();
    if (warp == kSolveWarp) {
      if (lane < kDeltaChunk) shared_.betas[lane] = lane < live ? sigmoid(high_bf16(scalars_)) : 0;
      if constexpr (!kPerChannel) products_.multiply_decays(low_bf16(scalars_), lane < live, shared_.chunk.decays);
    }
    convolve(live);
    __syncthreads();
    if constexpr (kPerChannel) {
      products_.multiply_channels(shared_.window, live, shared_.chunk);
      __syncthreads();
    }
  }

  __device__ void prepare_matrices(PreparedChunk<kPerChannel>& to) const {
    TileSums sums = {};
    if (warp == kSolveWarp) {
      products_.template gather<true>(shared_.chunk, sums);
      to.solve[lane] = solve_matrix(sums, shared_.betas);
    } else if (warp == kMixWarp) {
      products_.template gather<false>(shared_.chunk, sums);
      to.mix[lane] = mix_matrix(sums);
    }
  }

  __device__ void keep_inputs(int position, int end) const {
    inputs.keep_from_window(shared_.window, position, end);
    if (const int at = position + lane; warp == kSolveWarp && at >= inputs.first_kept() && at < end) {
      inputs.keep_scalars(at, scalars_);
    }
  }

  const DeltaInputs<kPerChannel> inputs;
  const int warp = delta_warp();
  const int lane = threadIdx.x % 32;

 private:
  // Rows past the live ones are zeros.
  __device__ void convolve(int live) const {
#pragma unroll 1
    for (uint32_t task = warp; task < 3 * kDeltaChunk / 2; task += kDeltaWarps) {
      const int first = task / 3 * 2;
      HeadRows& rows = shared_.chunk.heads[task % 3];
      if (first < live) {
        convolve_pair<kPerChannel>(shared_.window, shared_.taps, task % 3, first, live, rows);
      } else {
        *reinterpret_cast<uint4*>(&rows[first + lane / 16][lane % 16 * 8]) = {};
      }
    }
  }

  ChunkShared<kPerChannel>& shared_;
  const DecayedProducts<kPerChannel> products_;
  uint32_t scalars_ = 0;
};

template <bool kPerChannel>
class DecodeRun {
 public:
  __device__ DecodeRun(const DeltaHead<kPerChannel>& head, DecodeShared<kPerChannel>& shared)
      : head_(head), shared_(shared), preparer_(head, shared) {
    if (const int first = 4 * threadIdx.x; first < kDeltaHeadSize) {
      async_copy(shared_address(&shared.norm_weight[first]), head.args.output_norm.weight + first);
    }
  }

  __device__ void run() {
    const DeltaArgs& args = head_.args;
    const DeltaRun& run = head_.run;
    int position = run.old_boundary;
    preparer_.inputs.request_old(shared_.window, position);
    DeltaState<kPerChannel> state(head_, preparer_.warp);
    // Prefetch the state of the block that is likely to run on this SM next.
    if (const int later = blockIdx.y + args.runs_at_once; threadIdx.x == 32 && later < gridDim.y) {
      prefetch_to_l2(DeltaHead<kPerChannel>(args, later, head_.index).state(), kSlotHeadBytes<kPerChannel>);
    }
    // If all blocks are already resident, the next GEMV cannot take an SM from one, so let it queue at once.
    if (args.beside_gemv) allow_next_kernel();
    wait_for_previous_kernel(args.stamp);
    if (!args.beside_gemv) allow_next_kernel();
#pragma unroll 1
    while (position < run.end) {
      ChunkSums sums = work_on_chunk(state, position, min(run.end, position + kDeltaChunk));
      position += kDeltaChunk;
      if (position <= run.end) state.absorb(shared_.chunk, sums.updates);
      if (position == run.new_boundary) state.store();
      if (position < run.end) preparer_.inputs.request_old(shared_.window, position);
    }
  }

 private:
  __device__ ChunkSums work_on_chunk(const DeltaState<kPerChannel>& state, int position, int end) {
    const int warp = preparer_.warp;
    preparer_.inputs.request_fresh(shared_.window, position, end);
    outputs_.request_gates(shared_.gates[warp], position + 2 * warp, end);
    preparer_.prepare_rows(position, end);
    preparer_.prepare_matrices(shared_.chunk);
    ChunkSums sums = state.recall(shared_.chunk);
    preparer_.keep_inputs(position, end);
    __syncthreads();
    uint2 halves[2];
    state.solve(shared_.chunk, sums, halves);
#pragma unroll
    for (int half = 0; half < 2; ++half) *staged_place(shared_.outputs[half], warp) = halves[half];
    __syncthreads();
    outputs_.write(shared_.outputs[warp / 4][warp % 4], shared_.gates[warp], position + 2 * warp, end);
    return sums;
  }

  const DeltaHead<kPerChannel>& head_;
  DecodeShared<kPerChannel>& shared_;
  ChunkPreparer<kPerChannel> preparer_;
  const DeltaOutputs<kPerChannel> outputs_{head_, shared_.norm_weight};
};

template <bool kPerChannel>
__global__ void __launch_bounds__(kDeltaThreads, kDeltaBlocksPerSm)
    delta_decode(const __grid_constant__ DeltaArgs args) {
  static_assert(sizeof(DecodeShared<kPerChannel>) <= kMixerSharedBytes);
  extern __shared__ __align__(16) uint8_t bytes[];
  const DeltaHead<kPerChannel> head(args, blockIdx.y, blockIdx.x);
  if (head.run.first_record >= 0) return skip_run(args);
  DecodeRun<kPerChannel>(head, *reinterpret_cast<DecodeShared<kPerChannel>*>(bytes)).run();
}

template <bool kPerChannel>
__global__ void __launch_bounds__(kDeltaThreads, kPerChannel ? 4 : 6)
    delta_records(const __grid_constant__ DeltaArgs args) {
  extern __shared__ __align__(16) uint8_t bytes[];
  auto& shared = *reinterpret_cast<ChunkShared<kPerChannel>*>(bytes);
  // Last chunk first: L2 still holds the inputs written last, and will then hold the records that the scan reads first.
  const int number = gridDim.y - 1 - blockIdx.y;
  const int position = args.records[number].position;
  const DeltaHead<kPerChannel> head(args, args.records[number].run, blockIdx.x);
  const int end = min(head.run.end, position + kDeltaChunk);
  ChunkPreparer<kPerChannel> preparer(head, shared);
  preparer.inputs.request_old(shared.window, position);
  wait_then_allow_next(args.stamp);
  preparer.inputs.request_fresh(shared.window, position, end);
  preparer.prepare_rows(position, end);
  PreparedChunk<kPerChannel>& record = *head.record(number);
  if (preparer.warp >= kMixWarp) return preparer.prepare_matrices(record);
  constexpr int kUnits = offsetof(PreparedChunk<kPerChannel>, solve) / 16;
#pragma unroll
  for (int first = 0; first < kUnits; first += 32 * kMixWarp) {
    const int i = first + threadIdx.x;
    if (i < kUnits) reinterpret_cast<uint4*>(&record)[i] = reinterpret_cast<const uint4*>(&shared.chunk)[i];
  }
}

}  // namespace

KernelShape<DeltaArgs> delta_records_kernel(bool per_channel) {
  if (per_channel) return {delta_records<true>, kDeltaThreads, sizeof(ChunkShared<true>)};
  return {delta_records<false>, kDeltaThreads, sizeof(ChunkShared<false>)};
}

KernelShape<DeltaArgs> delta_decode_kernel(bool per_channel) {
  if (per_channel) return {{delta_decode<true>, kTma}, kDeltaThreads, sizeof(DecodeShared<true>)};
  return {{delta_decode<false>, kTma}, kDeltaThreads, sizeof(DecodeShared<false>)};
}

}  // namespace lockstep::cuda
