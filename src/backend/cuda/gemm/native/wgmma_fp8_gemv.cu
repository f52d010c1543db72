// The fused GEMV that also runs native FP8 matrices, in the order of fp8_blocks.cuh. These have no split-K: a warp
// takes a whole row tile, as a quarter of a wgmma. Each block quantises the inputs for itself, which is quicker than
// doing it once behind another grid barrier.
#include "backend/cuda/gemm/gemv_block.cuh"
#include "backend/cuda/gemm/native/fp8_blocks.cuh"
#include "backend/cuda/gemm/native/quantize.cuh"

namespace lockstep::cuda {
namespace {

class Fp8Gemv {
 public:
  __device__ Fp8Gemv(const GemvMemory& memory, const GemvMatrix& matrix, uint8_t* shared, RingCursor& cursor, int warp)
      : memory_(memory), matrix_(matrix), plan_(matrix.plan), shared_(shared), cursor_(cursor), warp_(warp) {}

  __device__ void multiply(int row_tile, bool is_first, float (&sums)[4]) {
    const int last_tile = matrix_.shape.row_tiles - 1;
    BlockScales scales(matrix_.block_scales, min(row_tile, last_tile), blocks());
    const int next_tile = row_tile + gridDim.x * plan_.block_row_tiles;
    if (next_tile <= last_tile) prefetch_line(matrix_.block_scales + int64_t{next_tile} * blocks() + threadIdx.x % 32);
    const float scale = is_first ? find_scale() : header().input_scales[token()];
    const int chunk_blocks = plan_.chunk_steps * plan_.stage_blocks;
    int chunk_start = -chunk_blocks;
#pragma unroll 1
    for (int first = 0; first < blocks(); first += BlockScales::kRun) {
      if (first == chunk_start + chunk_blocks) {
        chunk_start = first;
        if (first > 0) sync_warps(kMmaWarpsMeet, kMmaThreads);
        if (is_first || plan_.chunk_steps < plan_.steps) fill_chunk(first * kFp8BlockCols, scale);
      }
      const int count = min(BlockScales::kRun, blocks() - first);
      scales.reach(first);
      if (warp_ + plan_.idle_warps >= kMmaWarps) {
        for (int block = 0; block < count; block += plan_.stage_blocks) cursor_.advance(memory_.slots);
      } else if (plan_.stage_blocks == 1) {
        multiply_run<1>(first - chunk_start, count, scales, sums);
      } else if (plan_.stage_blocks == 2) {
        multiply_run<2>(first - chunk_start, count, scales, sums);
      } else {
        multiply_run<4>(first - chunk_start, count, scales, sums);
      }
    }
  }

 private:
  __device__ GemvHeader& header() const { return *reinterpret_cast<GemvHeader*>(shared_); }
  __device__ uint8_t* chunk() const { return shared_ + memory_.inputs_offset; }
  __device__ int blocks() const { return matrix_.shape.k_tiles / 2; }
  // A chunk is [16 columns][token], and a thread fills every kMmaThreads-th place, so it has one token.
  __device__ int token() const { return threadIdx.x & (1 << plan_.token_bits) - 1; }

  // Calls visit(place, values) for this thread's share of the columns, with zeros past the row's end.
  template <class Visit>
  __device__ void visit_inputs(int first_column, int columns, Visit visit) const {
    constexpr int kBatch = 2;
    const Bf16* row = matrix_.in + token() * matrix_.in_stride + first_column;
    const int places = columns / Sixteen::kCols << plan_.token_bits;
    const int live_columns = token() < matrix_.tokens ? min(columns, matrix_.in_columns - first_column) : 0;
#pragma unroll 1
    for (int first = threadIdx.x; first < places; first += kBatch * kMmaThreads) {
      Sixteen values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = (first + i * kMmaThreads >> plan_.token_bits) * Sixteen::kCols;
        if (column < live_columns) values[i].load(row + column);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kMmaThreads < places) visit(first + i * kMmaThreads, values[i]);
      }
    }
  }

  __device__ float find_scale() const {
    uint32_t peak = 0;
    visit_inputs(0, matrix_.in_columns, [&](int, const Sixteen& values) { peak = max(peak, values.peak()); });
    // The area of the split-K sums is free until this matrix's first item ends.
    uint32_t* peaks = reinterpret_cast<uint32_t*>(shared_ + kGemvHeaderBytes) + token() * kMmaWarps;
    if (plan_.token_bits == 0) {
      peak = __reduce_max_sync(kFullWarp, peak);
    } else {
      for (int bit = 1 << plan_.token_bits; bit < 32; bit *= 2) peak = max(peak, __shfl_xor_sync(kFullWarp, peak, bit));
    }
    if (threadIdx.x % 32 == token()) peaks[warp_] = peak;
    sync_warps(kMmaWarpsMeet, kMmaThreads);
#pragma unroll
    for (int i = 0; i < kMmaWarps / 4; ++i) {
      const uint4 four = reinterpret_cast<const uint4*>(peaks)[i];
      peak = max(max(peak, max(four.x, four.y)), max(four.z, four.w));
    }
    const float scale = row_scale(peak, kE4m3Max);
    if (threadIdx.x == token()) header().input_scales[token()] = scale;
    return scale;
  }

  __device__ void fill_chunk(int first_column, float scale) const {
    const float factor = 1 / scale;
    const int columns = min(plan_.chunk_columns, blocks() * kFp8BlockCols - first_column);
    visit_inputs(first_column, columns, [&](int place, const Sixteen& values) {
      reinterpret_cast<uint4*>(chunk())[place] = values.to_fp8(factor);
    });
    fence_async_proxy();
    sync_warps(kMmaWarpsMeet, kMmaThreads);
  }

  // With fewer than eight tokens the wgmma reads later columns as further tokens; their sums are dropped.
  template <int kBlocks>
  __device__ void multiply_run(int first_in_chunk, int count, const BlockScales& scales, float (&total)[4]) {
    const int pitch = 1 << plan_.token_bits;
    uint32_t inputs = descriptor_at(shared_address(chunk()), pitch) + first_in_chunk * 8 * pitch;
    const uint32_t ring = descriptor_at(shared_address(shared_) + memory_.ring_offset + warp_ / 4 * 4 * kFp8BlockBytes);
    const int arrivals = warp_ == 0 ? 1 + plan_.idle_warps : 1;
    const int block_units = plan_.block_row_tiles * (kFp8BlockBytes / 16);
#pragma unroll 1
    for (int block = 0; block < count; block += kBlocks) {
      const uint32_t weights = ring + cursor_.slot * (memory_.slot_bytes >> 4);
      float sums[kBlocks][4];
      barrier_wait(shared_address(&header().full[cursor_.slot]), cursor_.parity);
      wgmma_fence();
#pragma unroll
      for (int b = 0; b < kBlocks; ++b, inputs += 8 * pitch) {
        start_block(sums[b], weights + b * block_units, inputs, 2 * pitch);
      }
      wgmma_commit();
      BlockScale scale[kBlocks];
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) scale[b] = scales.at(block + b);
      wgmma_wait();
      if (threadIdx.x % 32 == 0) barrier_arrive(shared_address(&header().empty[cursor_.slot]), arrivals);
      cursor_.advance(memory_.slots);
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        pin(sums[b]);
        if (b == 0 || block + b < count) add_block(total, sums[b], scale[b]);
      }
    }
  }

  const GemvMemory& memory_;
  const GemvMatrix& matrix_;
  const GemvPlan& plan_;
  uint8_t* const shared_;
  RingCursor& cursor_;
  const int warp_;
};

template <PackingSet kPackings>
__global__ void __maxnreg__(kGemvRegisters) fp8_gemv(const __grid_constant__ GemvArgs args) {
  run_gemv<1, Fp8Gemv, kPackings>(args);
}

}  // namespace

Kernel<GemvArgs> fp8_gemv_kernel(bool has_codebooks) {
  return {has_codebooks ? fp8_gemv<kAnyPacking> : fp8_gemv<kWithoutCodebooks>, kTma | kFp8Wgmma};
}

}  // namespace lockstep::cuda
