// The persistent fused GEMV for up to four tokens, in the order of summation of GemmShape. It loads weights as the
// kernel of gemv_block.cuh does, but keeps a matrix's whole input in shared memory, and has other roles:
//   warps 0-11    fetch the input (gemv_handover.cuh), and multiply one split-K part of one row tile each
//   warps 12-14   pass the grid barriers, and run the epilogue (gemv_few_epilogue.cuh)
//   warp 15       one thread loads the weights (gemv_ring.cuh); without TMA, warps 15-18 copy them
// An input that is handed over needs no grid barrier, so only the epilogue waits for that, during the main loop.
#include "backend/cuda/gemm/gemv_few_epilogue.cuh"
#include "backend/cuda/gemm/gemv_loop.cuh"
#include "backend/cuda/gemm/grid_barrier.cuh"

namespace lockstep::cuda {
namespace {

enum NamedBarrier : uint8_t { kGridBarrierPassed = 1, kInputFetched, kSumsReady, kEpilogueMeets };

template <int kTokens>
struct Header : RingBarriers {
  uint64_t fetched_all;
  FewSums<kTokens> sums[2];  // items take them in turn
};
static_assert(sizeof(Header<1>) <= few_header_bytes(1) && sizeof(Header<kFewTokens>) <= few_header_bytes(kFewTokens));

// Matrices with one input are a group. The first fetches it, in the blocks that have an item of any.
__device__ bool fetches_input(const GemvMatrix& matrix) { return blockIdx.x < matrix.fetching_blocks; }

__device__ bool waits_for_input(const GemvMatrix& matrix) {
  return matrix.grid_barrier > 0 && matrix.handed_in == nullptr && fetches_input(matrix);
}

template <int kTokens, PackingSet kPackings>
class Multiplier {
 public:
  __device__ Multiplier(const GemvArgs& args, uint8_t* shared, int warp) : args_(args), shared_(shared), warp_(warp) {}

  __device__ void run() {
#pragma unroll 1
    for (int number = 0; number < args_.matrix_count; ++number) {
      const GemvMatrix& matrix = args_.matrices[number];
      const GemvLoop<1, false, kPackings> loop(args_.memory, matrix, shared_, warp_);
      int items_left = matrix.plan.items - first_item(matrix);
      if constexpr (kPackings != kWithoutCodebooks) fetch_codebook(matrix, number);
      fetch_input(matrix, number);
      if (number == args_.last_handed_in && threadIdx.x == 0) barrier_arrive(shared_address(&header().fetched_all));
      leave_stamp(matrix.stamp);
#pragma unroll 1
      for (; items_left > 0; items_left -= gridDim.x, turn_ ^= 1) {
        float sums[1][4] = {};
        loop.run(stage_, sums);
        leave_sums(sums[0]);
        sync_warps(kSumsReady, kMmaThreads + kEpilogueThreads);
      }
    }
  }

 private:
  __device__ Header<kTokens>& header() const { return *reinterpret_cast<Header<kTokens>*>(shared_); }

  // All warps met after their last item, so none still reads the old one. They meet again for the input.
  __device__ void fetch_codebook(const GemvMatrix& matrix, int number) const {
    const Packing packing = matrix.shape.packing;
    if (matrix.plan.codebook_stride == 0 || (number > 0 && args_.matrices[number - 1].shape.packing == packing)) return;
    keep_codebook(shared_address(shared_) + args_.memory.codebook_offset, packing, matrix.plan.codebook_stride);
  }

  // The warps take the tokens in turn; any count up to four divides their twelve.
  __device__ void fetch_input(const GemvMatrix& matrix, int number) const {
    constexpr int kAtOnce = kTokens == 1 ? 4 : 8;
    const int tokens = kTokens == 1 ? 1 : matrix.tokens;
    const int token = warp_ % tokens;
    const int thread = warp_ / tokens * 32 + lane_;
    const int threads = kMmaThreads / tokens;
    const int units = fetches_input(matrix) ? matrix.in_columns / 8 : 0;
    auto* to = reinterpret_cast<uint4*>(shared_ + few_header_bytes(kTokens) + token * matrix.plan.input_row_bytes);
    if (kTokens == 1 && matrix.handed_in != nullptr) {
      receive_row(to, reinterpret_cast<const uint4*>(matrix.handed_in), units);
    } else {
      const auto* from = reinterpret_cast<const uint4*>(matrix.in + token * matrix.in_stride);
      if (number == 0) wait_for_previous_kernel();
      if (waits_for_input(matrix)) sync_warps(kGridBarrierPassed, kMmaThreads + kEpilogueThreads);
      fetch_row<kAtOnce>(to, from, units, thread, threads);
    }
    sync_warps(kInputFetched, kMmaThreads);
  }

  // Lane 4 g + t has tokens 2 t and 2 t + 1.
  __device__ void leave_sums(const float (&sums)[4]) const {
#pragma unroll
    for (int next = 0; next < min(kTokens, 2); ++next) {
      const int token = lane_ % 4 * 2 + next;
      if (token < kTokens) header().sums[turn_][warp_][token][lane_ / 4] = {sums[next], sums[next + 2]};
    }
  }

  const GemvArgs& args_;
  uint8_t* const shared_;
  const int warp_;
  const int lane_ = threadIdx.x % 32;
  RingCursor stage_;
  int turn_ = 0;
};

__device__ void pass_grid_barrier(const GemvArgs& args, const GemvMatrix& matrix) {
  sync_warps(kEpilogueMeets, kEpilogueThreads);
  if (threadIdx.x == kMmaThreads) wait_at_grid_barrier(args.counter, matrix.grid_barrier * gridDim.x);
  __syncwarp();
  sync_warps(kEpilogueMeets, kEpilogueThreads);
  if (waits_for_input(matrix)) arrive_warps(kGridBarrierPassed, kMmaThreads + kEpilogueThreads);
  if (threadIdx.x == kMmaThreads && matrix.grid_barrier == args.grid_barriers) {
    leave_grid_barriers(args.counter, args.grid_barriers);
  }
}

template <int kTokens>
__device__ void finish_matrices(const GemvArgs& args, Header<kTokens>& header) {
  int turn = 0;
  allow_next_kernel();
#pragma unroll 1
  for (int number = 0; number < args.matrix_count; ++number) {
    const GemvMatrix& matrix = args.matrices[number];
    if (number == 0) {
      header.wait_for_start();
    } else if (matrix.grid_barrier > 0) {
      pass_grid_barrier(args, matrix);
    }
#pragma unroll 1
    for (int item = first_item(matrix); item < matrix.plan.items; item += gridDim.x, turn ^= 1) {
      const FewEpilogue<kTokens> epilogue(matrix, item);
      sync_warps(kSumsReady, kMmaThreads + kEpilogueThreads);
      epilogue.finish(header.sums[turn]);
    }
  }
}

template <int kTokens, PackingSet kPackings>
__global__ void __maxnreg__(kGemvRegisters) few_token_gemv(const __grid_constant__ GemvArgs args) {
  extern __shared__ __align__(128) uint8_t shared[];
  auto& header = *reinterpret_cast<Header<kTokens>*>(shared);
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  if (threadIdx.x == kMmaThreads) prefetch_tensor_map(args.matrices[0].weights);
  if (threadIdx.x % 32 == 0) {
    if (warp == 0) barrier_init(shared_address(&header.fetched_all), 1);
    header.init(warp);
  }
  __syncthreads();
  if (warp < kMmaWarps) return Multiplier<kTokens, kPackings>(args, shared, warp).run();
  if (warp < kMmaWarps + kEpilogueThreads / 32) return finish_matrices(args, header);
  if (threadIdx.x % 32 < kFillingLanes) produce_weights(args, header, shared_address(shared) + args.memory.ring_offset);
  __syncwarp();
  if (args.handed_units == 0 || (kIsAmpere && warp >= kGemvThreads / 32)) return;
  barrier_wait(shared_address(&header.fetched_all), 0);
  leave_handovers(args);
}

}  // namespace

Kernel<GemvArgs> few_token_gemv_kernel(int tokens, bool has_codebooks) {
  if (has_codebooks) return tokens == 1 ? few_token_gemv<1, kAnyPacking> : few_token_gemv<kFewTokens, kAnyPacking>;
  return tokens == 1 ? few_token_gemv<1, kWithoutCodebooks> : few_token_gemv<kFewTokens, kWithoutCodebooks>;
}

}  // namespace lockstep::cuda
