// Attention among all the patches of a picture, through mma.sync. `patch_inputs` first norms and turns the projected
// rows in place. A block then takes 128 queries of one head, 32 to a warp, and reads keys and values from those rows in
// blocks of 64. The order of summation is that of softmax.cuh, with the whole picture as one KV split.
#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/vision/arguments.h"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockKeys = 64;
// Stages of keys and values. The queries pass through the last one first.
constexpr int kRing = 3;

__device__ void normalize_heads(const PatchAttentionArgs& args, float* values) {
  const int size = args.shape.head_size;
  const int lane = threadIdx.x % 32;
  for (int index = threadIdx.x / 32; index < 3 * args.shape.heads; index += blockDim.x / 32) {
    float* head = values + index * size;
    const NormArgs norm = args.norms[index / args.shape.heads];
    float squares = 0;
    for (int i = lane; i < size; i += 32) squares += head[i] * head[i];
    const float scale = inverse_rms(warp_sum(squares), size, norm.epsilon);
    for (int i = lane; i < size; i += 32) head[i] = head[i] * scale * norm.weight[i];
  }
}

// A thread keeps to one pair, and takes it in every few heads.
__device__ void rotate_heads(const PatchAttentionArgs& args, float* values) {
  const PatchAttentionShape& shape = args.shape;
  const int pairs = shape.head_size / 2;
  const int pair = threadIdx.x % pairs;
  const int heads_at_once = blockDim.x / pairs;
  if (threadIdx.x >= heads_at_once * pairs) return;
  const int entry = shape.rotation(pair, args.grid.y(blockIdx.x), args.grid.x(blockIdx.x));
  const float2 turn = reinterpret_cast<const float2*>(args.rotations)[entry];
  for (int head = threadIdx.x / pairs; head < 2 * shape.heads; head += heads_at_once) {
    float* first = values + head * shape.head_size + shape.pair_start(pair);
    const float2 old = {first[0], first[shape.pair_gap()]};
    first[0] = old.x * turn.x - old.y * turn.y;
    first[shape.pair_gap()] = old.y * turn.x + old.x * turn.y;
  }
}

__global__ void patch_inputs(const __grid_constant__ PatchAttentionArgs args) {
  extern __shared__ __align__(16) float values[];
  const bool has_norms = args.norms[0].weight != nullptr;
  const int width = (has_norms ? 3 : 2) * args.shape.output_width();
  Bf16* row = args.projected + int64_t{blockIdx.x} * 3 * args.shape.output_width();
  wait_then_allow_next(args.stamp);
#pragma unroll 4
  for (int i = 4 * threadIdx.x; i < width; i += 4 * blockDim.x) {
    *reinterpret_cast<float4*>(values + i) = load_four(row + i);
  }
  __syncthreads();
  if (has_norms) normalize_heads(args, values);
  __syncthreads();
  if (args.rotations != nullptr) rotate_heads(args, values);
  __syncthreads();
  for (int i = 4 * threadIdx.x; i < width; i += 4 * blockDim.x) store_four(row + i, load_four(values + i));
}

// For heads of up to kUnits units of 16 bytes. Smaller ones are filled with zeros as they are loaded.
template <int kUnits>
class PatchBlock {
 public:
  static constexpr int kSteps = (kUnits + 1) / 2;
  // An odd number of units between rows keeps ldmatrix free of bank conflicts.
  static constexpr int kRowBytes = 16 * (2 * kSteps + 1);
  static constexpr int kTileBytes = kBlockKeys * kRowBytes;
  static constexpr int kSharedBytes = 2 * kRing * kTileBytes;

  __device__ PatchBlock(const PatchAttentionArgs& args, uint32_t shared) : args_(args), shared_(shared) {}

  __device__ void run() {
    wait_then_allow_next(args_.stamp);
    load_queries();
#pragma unroll
    for (Sums& one : sums_) one.clear();
#pragma unroll 1
    for (int key = 0, stage = 0; key < patches_; key += kBlockKeys, stage = stage == kRing - 1 ? 0 : stage + 1) {
      wait_for_async_copies<kRing - 2>();
      __syncthreads();
      request_block(key + (kRing - 1) * kBlockKeys, stage == 0 ? kRing - 1 : stage - 1);
      add_block(key, stage_at(stage));
    }
    write();
  }

 private:
  using Sums = AttentionSums<kUnits>;

  __device__ uint32_t stage_at(int stage) const { return shared_ + 2 * stage * kTileBytes; }

  // Two threads share a row. `part` is 0, 1 or 2 for queries, keys or values. Rows beyond the last are zeros.
  __device__ void request_tile(int part, int first_row, uint32_t to) const {
    const int row = threadIdx.x / 2;
    const int width = args_.shape.output_width();
    const bool is_live = first_row + row < patches_;
    const Bf16* from = args_.projected + (int64_t{is_live ? first_row + row : 0} * 3 + part) * width +
                       blockIdx.y * args_.shape.head_size;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int unit = 2 * step + threadIdx.x % 2;
      const bool is_inside = 8 * unit < args_.shape.head_size;
      async_copy(to + row * kRowBytes + 16 * unit, from + (is_inside ? 8 * unit : 0), is_live && is_inside);
    }
  }

  __device__ void request_block(int key, int stage) const {
    if (key < patches_) {
      request_tile(1, key, stage_at(stage));
      request_tile(2, key, stage_at(stage) + kTileBytes);
    }
    commit_async_copies();
  }

  __device__ void load_queries() {
    const uint32_t tile = stage_at(kRing - 1);
    request_tile(0, blockIdx.x * kPatchTileRows, tile);
    request_tile(0, blockIdx.x * kPatchTileRows + kBlockKeys, tile + kTileBytes);
    commit_async_copies();
#pragma unroll
    for (int stage = 0; stage < kRing - 1; ++stage) request_block(stage * kBlockKeys, stage);
    wait_for_async_copies<kRing - 1>();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int row = threadIdx.x / 32 * 32 + i / kSteps * 16 + lane_ % 16;
      load_matrices(queries_[i / kSteps][i % kSteps], tile + row * kRowBytes + 32 * (i % kSteps) + lane_ / 16 * 16);
    }
  }

  __device__ void add_block(int key, uint32_t stage) {
    float scores[2][8][4] = {};
    const uint32_t keys = stage + (lane_ / 16 * 8 + lane_ % 8) * kRowBytes + lane_ / 8 % 2 * 16;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int j = i % 4 * 2;
      uint32_t four[4];
      load_matrices(four, keys + 8 * j * kRowBytes + i / 4 * 32);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma_bf16(scores[half][j], queries_[half][i / 4], four[0], four[1]);
        mma_bf16(scores[half][j + 1], queries_[half][i / 4], four[2], four[3]);
      }
    }
    if (key + kBlockKeys > patches_) {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        if (key + i / 4 % 8 * 8 + lane_ % 4 * 2 + i % 2 >= patches_) scores[i / 32][i / 4 % 8][i % 4] = -INFINITY;
      }
    }
    BlockWeights blocks[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      blocks[half].exponentiate(scores[half], args_.shape.score_scale * kLog2E);
      blocks[half].round(scores[half]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) sums_[half].admit(blocks[half]);
    const uint32_t values = stage + kTileBytes + lane_ % 16 * kRowBytes + lane_ / 16 * 16;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int step = i / kSteps;
      const int f = i % kSteps * 2;
      uint32_t four[4];
      load_matrices_transposed(four, values + 16 * step * kRowBytes + 16 * f);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma_bf16(sums_[half].weighted[f], blocks[half].weights[step], four[0], four[1]);
        if (f + 1 < kUnits)
          mma_bf16(sums_[half].weighted[(f + 1) % kUnits], blocks[half].weights[step], four[2], four[3]);
      }
    }
  }

  __device__ void write() {
#pragma unroll
    for (Sums& one : sums_) one.end_split();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Sums& sums = sums_[i / 2];
      const int row = blockIdx.x * kPatchTileRows + threadIdx.x / 32 * 32 + 8 * i + lane_ / 4;
      Bf16* to = args_.out + int64_t{row} * args_.shape.output_width() + blockIdx.y * args_.shape.head_size;
#pragma unroll
      for (int f = 0; f < kUnits; ++f) {
        if (row >= patches_ || 8 * f >= args_.shape.head_size) continue;
        const float2 pair = {sums.weighted[f][i % 2 * 2], sums.weighted[f][i % 2 * 2 + 1]};
        reinterpret_cast<uint32_t*>(to)[4 * f + lane_ % 4] = finish_pair(pair, sums.weight_sum[i % 2], false, 0);
      }
    }
  }

  const PatchAttentionArgs& args_;
  const uint32_t shared_;
  const int patches_ = args_.grid.patches();
  const int lane_ = threadIdx.x % 32;
  uint32_t queries_[2][kSteps][4];
  Sums sums_[2];
};

template <int kUnits>
__global__ void __launch_bounds__(kThreads, 2) patch_attention(const __grid_constant__ PatchAttentionArgs args) {
  extern __shared__ __align__(128) uint8_t shared[];
  PatchBlock<kUnits>(args, shared_address(shared)).run();
}

template <int kUnits>
KernelShape<PatchAttentionArgs> shape_of() {
  static_assert(PatchBlock<kUnits>::kSharedBytes <= kLeastSharedBytes);
  return {patch_attention<kUnits>, kThreads, PatchBlock<kUnits>::kSharedBytes};
}

}  // namespace

Kernel<PatchAttentionArgs> patch_inputs_kernel() { return patch_inputs; }

KernelShape<PatchAttentionArgs> patch_attention_kernel(int head_size) {
  return head_size <= 64 ? shape_of<8>() : shape_of<kMostPatchHeadSize / 8>();
}

}  // namespace lockstep::cuda
