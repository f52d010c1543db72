// The second pass of a decode in two passes: multiplies the first pass's softmax weights by V. A block takes some value
// columns of one KV split and head, in the order of summation of softmax.cuh.
//
// The first warps have eight columns each. A warp's MMAs form one dependent chain over the whole split, which sets the
// kernel's time, so it takes a stage of four KV blocks at once. The last four warps each fetch one block of a stage.
#include <cstddef>

#include "backend/cuda/attention/handover.cuh"
#include "backend/cuda/attention/records.cuh"
#include "backend/cuda/attention/tile.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kStageBlocks = 4;
constexpr int kMostStages = 8;
constexpr int kRingBytes = 74 << 10;

template <int kSize, int kColumns>
using ValueTile = AttentionTile<kSize, kColumns, kColumns, kColumns / 8>;

// A block's columns of a value tile, in shared memory.
template <int kColumns>
struct Slice {
  static constexpr uint32_t kUnits = kColumns / 8;  // of 16 bytes, for each token
  static constexpr int kBytes = kPageTokens * kUnits * 16;

  // Units are swizzled, so that ldmatrix meets no bank conflict.
  __device__ static int offset(uint32_t token, uint32_t unit) {
    return 16 * (token * kUnits + (unit ^ token * kUnits / 8) % kUnits);
  }
};

// A stage holds [slice of V | record] for each of its blocks. The more rows a record has, the fewer stages fit.
struct ValueShared {
  uint8_t ring[kRingBytes];
  uint64_t full[kMostStages];
  uint64_t empty[kMostStages];
};

// A warp's place in the ring.
class Stages {
 public:
  __device__ Stages(ValueShared& shared, int block_bytes)
      : block_bytes_(block_bytes),
        count_(min(kRingBytes / (kStageBlocks * block_bytes), kMostStages)),
        shared_(shared_address(&shared)) {
    // Otherwise the compiler works the address out anew at each use, from a slow special register.
    asm volatile("" : "+r"(shared_));
  }

  __device__ int blocks() const { return count_ * kStageBlocks; }
  __device__ uint32_t block(int index) const { return shared_ + (current_ * kStageBlocks + index) * block_bytes_; }
  __device__ uint32_t full() const { return shared_ + offsetof(ValueShared, full) + 8 * current_; }
  __device__ uint32_t empty() const { return shared_ + offsetof(ValueShared, empty) + 8 * current_; }
  __device__ void wait_until_full() const { barrier_wait(full(), parity_); }
  __device__ void wait_until_empty() const { barrier_wait(empty(), parity_ ^ 1); }
  __device__ void advance() {
    if (++current_ < count_) return;
    current_ = 0;
    parity_ ^= 1;
  }

 private:
  const int block_bytes_;
  const int count_;
  uint32_t shared_;
  int current_ = 0;
  uint32_t parity_ = 0;
};

template <int kSize, int kColumns>
class Fetcher {
 public:
  __device__ Fetcher(const ValueTile<kSize, kColumns>& tile, ValueShared& shared, int warp)
      : tile_(tile),
        stages_(shared, Slice<kColumns>::kBytes + weight_record_bytes(tile.live_rows())),
        records_(tile.live_rows()),
        warp_(warp) {}

  __device__ void run() {
    const AttentionItem& item = tile_.item;
    const int blocks = tile_.blocks();
    // Lane s finds the warp's block of stage s, so that no stage waits for the page table.
    static_assert(kLongestKvSplit <= 32 * kStageBlocks * kPageTokens);
    own_values_ =
        tile_.key_tile_of(min(lane_ * kStageBlocks + warp_, blocks - 1)) + kv_tile_bytes(kSize, tile_.args.kv_type);
    // What earlier steps wrote fills the ring before the first pass has ended.
    const int old_blocks = max(item.run_position - item.first_key, 0) / kPageTokens;
    const int early = min(min(old_blocks, blocks), stages_.blocks());
#pragma unroll 1
    for (int block = warp_; block < early; block += kStageBlocks) fetch_values(block, stages_.block(block));
    const uint8_t* record = records_.find(tile_.args, item, warp_, tile_.kv_head) + 16 * lane_;
    const int stride = kStageBlocks * tile_.args.shape.kv_heads * records_.bytes();
    wait_for_previous_kernel();
#pragma unroll 1
    for (int block = warp_; block - warp_ < blocks; block += kStageBlocks, record += stride, stages_.advance()) {
      const uint32_t to = stages_.block(warp_);
      stages_.wait_until_empty();
      if (block < blocks) {
#pragma unroll
        for (int at = 0; at < weight_record_bytes(kDecodeTileRows); at += 16 * 32) {
          if (at + 16 * lane_ < records_.bytes())
            async_copy(to + Slice<kColumns>::kBytes + at + 16 * lane_, record + at);
        }
        if (block >= early) fetch_values(block, to);
      }
      warp_arrives_after_copies(stages_.full());
    }
    wait_for_all_async_copies();
  }

 private:
  __device__ const uint8_t* values_of(uint32_t block) const {
    return reinterpret_cast<const uint8_t*>(
        __shfl_sync(kFullWarp, reinterpret_cast<uintptr_t>(own_values_), block / kStageBlocks));
  }

  __device__ void fetch_values(uint32_t block, uint32_t slice) const {
    constexpr int kUnits = Slice<kColumns>::kUnits;
    constexpr int kTokens = 32 / kUnits;  // that the warp copies at once
    constexpr int kRounds = kPageTokens / kTokens;
    const uint8_t* values = values_of(block);
    const int token = lane_ / kUnits;
    const int from = tile_offset(kPageTokens, token, tile_.block_column() / 8 + lane_ % kUnits);
    const uint32_t to = slice + Slice<kColumns>::offset(token, lane_ % kUnits);
    if (tile_.args.kv_type == KvType::k16Bit) {
#pragma unroll
      for (int i = 0; i < kRounds; ++i) async_copy(to + 512 * i, values + from + i * kTokens * 128);
      return;
    }
    // These loads hold the warp up, so a later stage is brought nearer meanwhile.
    const uint8_t* later = values_of(block + 3 * kStageBlocks);
    if (lane_ == 0 && tile_.block_column() % kPanelColumns == 0) {
      prefetch_to_l2(later + tile_.block_column() * kPageTokens, kPanelBytes / 2);
      prefetch_to_l2(later + kPageTokens * kSize, kPageTokens * sizeof(float));
    }
    uint2 codes[kRounds];
    float steps[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      codes[i] = __ldcg(reinterpret_cast<const uint2*>(values + from / 2 + i * kTokens * 64));
      steps[i] = __ldcg(reinterpret_cast<const float*>(values + kPageTokens * kSize) + i * kTokens + token);
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      *static_cast<uint4*>(__cvta_shared_to_generic(to + 512 * i)) = widen_unit(codes[i], steps[i]);
  }

  const ValueTile<kSize, kColumns>& tile_;
  Stages stages_;
  const WeightRecords records_;
  const int warp_;
  const int lane_ = threadIdx.x % 32;
  const uint8_t* own_values_ = nullptr;
};

template <int kColumns>
class Multiplier {
 public:
  __device__ Multiplier(ValueShared& shared, int rows, int warp)
      : stages_(shared, kSliceBytes + weight_record_bytes(rows)),
        records_(rows),
        lane_offset_(Slice<kColumns>::offset(threadIdx.x % 32, warp)) {}

  __device__ void run(int blocks, AttentionSums<1>& sums) {
#pragma unroll 1
    for (int left = blocks; left > 0;) {
      stages_.wait_until_full();
      if (left >= kStageBlocks && admit_level_stage(sums)) {
        left = multiply_level_stages(left, sums);
      } else {
        add_blocks(min(left, kStageBlocks), sums);
        left -= kStageBlocks;
      }
    }
  }

 private:
  static constexpr int kSliceBytes = Slice<kColumns>::kBytes;

  struct Operands {
    BlockWeights block;
    uint32_t values[2][4];

    __device__ void multiply(AttentionSums<1>& sums) const {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        mma_bf16(sums.weighted[0], block.weights[step], values[step / 2][step % 2 * 2],
                 values[step / 2][step % 2 * 2 + 1]);
      }
    }

    // For barrier_arrive_after.
    __device__ uint32_t dependency() const {
      return block.weights[0][0] | block.weights[1][0] | block.weights[2][0] | block.weights[3][0] | values[0][0] |
             values[1][0];
    }
  };

  __device__ void load(int index, Operands& operands) const {
    const uint32_t slice = stages_.block(index);
    load_matrices_transposed(operands.values[0], slice + lane_offset_);
    records_.load_weights(slice + kSliceBytes, operands.block.weights);
    load_matrices_transposed(operands.values[1], slice + kSliceBytes / 2 + lane_offset_);
  }

  // Takes a stage block by block, whatever their bases.
  __device__ void add_blocks(int count, AttentionSums<1>& sums) {
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      Operands operands;
      records_.load_scalars(stages_.block(index) + kSliceBytes, operands.block);
      load(index, operands);
      sums.admit(operands.block);
      operands.multiply(sums);
    }
    barrier_arrive_after(__float_as_uint(sums.weighted[0][0]), stages_.empty());
    stages_.advance();
  }

  // Does what AttentionSums::admit would for each block of the stage, unless anything would have to be scaled.
  __device__ bool admit_level_stage(AttentionSums<1>& sums) const {
    BlockWeights blocks[kStageBlocks];
#pragma unroll
    for (int index = 0; index < kStageBlocks; ++index)
      records_.load_scalars(stages_.block(index) + kSliceBytes, blocks[index]);
    AttentionSums<1> admitted = sums;
    bool is_level = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      admitted.largest[half] = blocks[0].base[half];
      is_level &= needs_no_scaling(sums.largest[half], blocks[0].base[half]);
#pragma unroll
      for (int index = 0; index < kStageBlocks; ++index) {
        is_level &= blocks[index].base[half] == blocks[0].base[half];
        admitted.weight_sum[half] += blocks[index].sum[half];
      }
    }
    is_level = __all_sync(kFullWarp, is_level);
    if (is_level) sums = admitted;
    return is_level;
  }

  // Multiplies an admitted stage, and the level ones that follow it. Operands are loaded half a stage ahead, so that
  // the chain of MMAs never waits. Returns how many blocks are left.
  __device__ int multiply_level_stages(int left, AttentionSums<1>& sums) {
    Operands operands[kStageBlocks];
    load(0, operands[0]);
    load(1, operands[1]);
#pragma unroll 1
    for (;;) {
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        load(2 + index, operands[2 + index]);
        operands[index].multiply(sums);
      }
      const uint32_t empty = stages_.empty();
      const uint32_t front = __float_as_uint(sums.weighted[0][0]);
      const auto release = [&] {
        barrier_arrive_after(front | operands[2].dependency() | operands[3].dependency(), empty);
      };
      stages_.advance();
      left -= kStageBlocks;
      if (left < kStageBlocks) {
        release();
        operands[2].multiply(sums);
        operands[3].multiply(sums);
        return left;
      }
      stages_.wait_until_full();
      release();
      const bool is_level = admit_level_stage(sums);
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        load(index, operands[index]);
        operands[2 + index].multiply(sums);
      }
      if (!is_level) return left;
    }
  }

  Stages stages_;
  const WeightRecords records_;
  const int lane_offset_;
};

template <int kColumns>
constexpr int kThreads = 32 * (kColumns / 8 + kStageBlocks);

// Wide blocks come in large numbers, so three share an SM. Narrow ones have the registers to load further ahead.
template <int kSize, int kColumns>
__global__ void __launch_bounds__(kThreads<kColumns>, kColumns == 32 ? 3 : 2)
    value_pass(const __grid_constant__ AttentionArgs args) {
  constexpr int kMultipliers = kColumns / 8;
  extern __shared__ __align__(128) uint8_t bytes[];
  auto& shared = *reinterpret_cast<ValueShared*>(bytes);
  // Lets the output GEMM load its weights during attention.
  allow_next_kernel();
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  if (threadIdx.x < kMostStages) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), kStageBlocks);
    barrier_init(shared_address(&shared.empty[threadIdx.x]), kMultipliers);
  }
  const ValueTile<kSize, kColumns> tile(args, 0, warp % kMultipliers);
  if (tile.item.tokens == 0) return;
  __syncthreads();
  if (warp >= kMultipliers) return Fetcher<kSize, kColumns>(tile, shared, warp - kMultipliers).run();
  Multiplier<kColumns> multiplier(shared, tile.live_rows(), warp);
  auto output = tile.output();
  AttentionSums<1> sums;
  sums.clear();
  wait_for_previous_kernel(args.stamp);
  output.load_gates();
  multiplier.run(tile.blocks(), sums);
  sums.end_split();
  if (tile.item.hands_over == 0) return tile.write(sums, output);
  const int column = tile.block_column() + tile.column_in_piece + threadIdx.x % 4 * 2;
  if (tile.item.part > 0) return hand_over_split(tile, column, sums);
  merge_handed_splits(tile, column, sums, output);
}

template <int kSize, int kColumns>
KernelShape<AttentionArgs> shape_of() {
  static_assert(sizeof(ValueShared) <= kMixerSharedBytes);
  return {value_pass<kSize, kColumns>, kThreads<kColumns>, sizeof(ValueShared)};
}

}  // namespace

KernelShape<AttentionArgs> value_pass_kernel(int head_size, int columns) {
  return for_head_size(head_size,
                       [columns](auto size) { return columns == 16 ? shape_of<size, 16>() : shape_of<size, 32>(); });
}

}  // namespace lockstep::cuda
