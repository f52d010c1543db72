// One warp's share of one matrix in a fused GEMV: one split-K part of one row tile for each work item, through
// mma.sync. Weights are the A operand and the tokens the B operand. The parts of a row tile then pass through shared
// memory and are added first to last.
//
// A lone warp takes several cycles for each instruction, and the whole GPU waits for those before and after the main
// loop. So the constructor works out all that it can while the blocks are still at the grid barrier.
#pragma once

#include <type_traits>

#include "backend/cuda/gemm/gemv_ring.cuh"
#include "backend/cuda/weights/tiles.cuh"

namespace lockstep::cuda {

enum GemvBarrier : uint8_t { kMatrixMayStart = 1, kChunkArrived, kSumsReady, kMatrixDone };

inline constexpr int kMmaThreads = 32 * kMmaWarps;
inline constexpr int kScaleThreads = 32 * kGemvScaleWarps;

// A NativeGemv, unless it is void, multiplies the matrices whose inputs are quantised.
template <class NativeGemv>
class GemvWarp {
 public:
  __device__ GemvWarp(const GemvArgs& args, const GemvMatrix& matrix, uint8_t* shared, RingCursor& cursor, int warp)
      : memory_(args.memory),
        matrix_(matrix),
        plan_(matrix.plan),
        shared_(shared),
        cursor_(cursor),
        warp_(warp),
        block_tile_(warp * plan_.warp_to_tile >> 8),
        k_part_(warp - block_tile_ * matrix.shape.k_parts),
        item_(first_item(matrix)) {
    column_ = 8 * (32 * block_tile_ + lane_);
    if (!is_working()) column_ = plan_.chunk_columns;
    source_ = matrix.in + k_part_ * matrix.part_columns + column_;
    chunk_ = shared_address(shared) + kGemvHeaderBytes + kGemvSumBytes + 2 * k_part_ * plan_.chunk_columns;
    prepare_item();
  }

  __device__ void run() {
    if (item_ >= plan_.items) return;
    if (!is_native()) request_chunk(0, 0);
    for (int round = 0;; ++round) {
      const float residual =
          matrix_.epilogue == Epilogue::kAddToResidual && first_token() < tokens_ ? matrix_.residual[at_] : 0.0F;
      float sums[4] = {};
      if (!is_native()) {
        multiply(sums, round > 0 && keeps_inputs());
      } else if constexpr (kHasNative) {
        NativeGemv(memory_, matrix_, shared_, cursor_, warp_).multiply(row_tile(), round, sums);
      }
      // As [token / 2][row % 8][row / 8][token % 2].
      reinterpret_cast<float4*>(sums_of(warp_))[lane_ % 4 * 8 + lane_ / 4] = {sums[0], sums[1], sums[2], sums[3]};
      sync_threads(kSumsReady, kMmaThreads + (round == 0 ? kScaleThreads : 0));
      finish(residual);
      item_ += gridDim.x;
      if (item_ >= plan_.items) return;
      if (!is_native() && !keeps_inputs()) request_chunk(0, 0);
      prepare_item();
      sync_threads(kChunkArrived, kMmaThreads);
    }
  }

 private:
  static constexpr bool kHasNative = !std::is_void_v<NativeGemv>;

  __device__ bool is_native() const { return kHasNative && matrix_.shape.packing == Packing::kNativeFp8; }
  __device__ bool is_working() const { return block_tile_ < plan_.block_row_tiles; }
  __device__ bool keeps_inputs() const { return plan_.steps <= 2 * plan_.chunk_steps; }
  __device__ int row_tile() const { return item_ * plan_.block_row_tiles + block_tile_; }
  __device__ int first_token() const { return 2 * k_part_ + lane_ / 16; }
  __device__ GemvHeader& header() const { return *reinterpret_cast<GemvHeader*>(shared_); }
  __device__ float* sums_of(int warp) const {
    return reinterpret_cast<float*>(shared_ + kGemvHeaderBytes) + warp * kTileRows * kGemvTokens;
  }

  // Prepares the epilogue, where a row tile's warps share out the tokens, two at a time, with a lane for each row.
  __device__ void prepare_item() {
    const bool has_rows = is_working() && row_tile() < matrix_.shape.row_tiles;
    const bool gated = matrix_.epilogue == Epilogue::kGated;
    const int row = (has_rows ? row_tile() : 0) * kTileRows + lane_ % 16;
    const int column = gated ? row_tile() * 8 + lane_ % 16 : row;
    terms_ = matrix_.row_terms[row];
    norm_weight_ = matrix_.epilogue == Epilogue::kAddToResidual ? matrix_.norm_weight[row] : 0.0F;
    tokens_ = has_rows && column < matrix_.outputs && !(gated && lane_ % 16 >= 8) ? matrix_.tokens : 0;
    at_ = first_token() * matrix_.out_stride + column;
  }

  // A chunk is [token][split-K part][columns]. A part that ends in half a stage is padded with zeros, like its weights.
  __device__ void request_chunk(int buffer, int first_column) const {
    const int live_columns = matrix_.part_columns - first_column;
    const int columns = min(plan_.chunk_columns, live_columns + kTileCols);
    const int stride = 256 * plan_.block_row_tiles;
#pragma unroll 1
    for (int column = column_; column < columns; column += stride) {
      const bool live = column < live_columns;
      const Bf16* from = live ? source_ + (first_column + column - column_) : matrix_.in;
      uint32_t to = chunk_ + buffer * memory_.chunk_bytes + 2 * column;
#pragma unroll 1
      for (int token = 0; token < matrix_.tokens; ++token, from += matrix_.in_stride, to += plan_.chunk_row_bytes) {
        async_copy(to, from, live);
      }
    }
    commit_async_copies();
  }

  __device__ void multiply(float (&sums)[4], bool has_inputs) {
    // Lanes past the last token read it again; their sums are dropped.
    const uint32_t inputs = chunk_ + min(lane_ % 8, matrix_.tokens - 1) * plan_.chunk_row_bytes + lane_ / 8 * 16;
    if (!is_working()) return sit_out(has_inputs);
    visit_weight_tile(matrix_.shape.packing, [&]<class WeightTile>(WeightTile) {
      constexpr int kTiles = mma_stage_tiles(WeightTile::kPacking);
      WeightTile tiles[kTiles];
#pragma unroll
      for (int s = 0; s < kTiles; ++s) load(tiles, s);
#pragma unroll 1
      for (int step = 0, buffer = 0; step < plan_.steps; buffer ^= 1) {
        const int end = min(step + plan_.chunk_steps, plan_.steps);
        if (!has_inputs) next_chunk(buffer ^ 1, end * kTiles * kTileCols);
        multiply_chunk(tiles, inputs + buffer * memory_.chunk_bytes, step, end, sums);
        step = end;
      }
    });
  }

  __device__ void sit_out(bool has_inputs) {
#pragma unroll 1
    for (int step = 0; step < plan_.steps; ++step) cursor_.advance(memory_.slots);
#pragma unroll 1
    for (int step = 0; step < plan_.steps && !has_inputs; step += plan_.chunk_steps)
      sync_threads(kChunkArrived, kMmaThreads);
  }

  __device__ void next_chunk(int spare_buffer, int next_column) const {
    wait_for_async_copies();
    sync_threads(kChunkArrived, kMmaThreads);
    if (next_column < matrix_.part_columns) request_chunk(spare_buffer, next_column);
  }

  template <class WeightTile, int kTiles>
  __device__ void load(WeightTile (&tiles)[kTiles], int s) {
    if (s == 0) barrier_wait(shared_address(&header().full[cursor_.slot]), cursor_.parity);
    const int offset =
        memory_.ring_offset + cursor_.slot * memory_.slot_bytes + (warp_ * kTiles + s) * WeightTile::kBytes;
    tiles[s].load(shared_ + offset, lane_);
  }

  // Frees a stage. The barrier counts all twelve warps, so warp 0 also arrives for those with no work in this matrix.
  __device__ void release(uint32_t dependency) {
    barrier_arrive_after(dependency, shared_address(&header().empty[cursor_.slot]),
                         warp_ == 0 ? 1 + plan_.idle_warps : 1);
    cursor_.advance(memory_.slots);
  }

  // Software-pipelined: a tile's registers are reloaded from the next stage as soon as its MMAs have been issued.
  template <class WeightTile, int kTiles>
  __device__ void multiply_chunk(WeightTile (&tiles)[kTiles], uint32_t inputs, int step, int end, float (&sums)[4]) {
#pragma unroll 1
    for (; step < end; ++step) {
#pragma unroll
      for (int s = 0; s < kTiles; ++s, inputs += 2 * kTileCols) {
        tiles[s].multiply(inputs, sums);
        if (s == 0) release(tiles[0].dependency() | tiles[kTiles - 1].dependency());
        if (step + 1 < plan_.steps) load(tiles, s);
      }
    }
  }

  __device__ void finish(float residual) const {
    const int k_parts = matrix_.shape.k_parts;
    const float* sums = sums_of(warp_ - k_part_) + 32 * k_part_ + lane_ % 8 * 4 + lane_ / 8 % 2 * 2 + lane_ / 16;
    if (!is_working()) return;
    int at = at_;
#pragma unroll 1
    for (int pair = k_part_; 2 * pair < matrix_.tokens; pair += k_parts, sums += 32 * k_parts) {
      const int token = 2 * pair + lane_ / 16;
      float sum = sums[0];
#pragma unroll
      for (int s = 1; s < kMaxKParts; ++s) {
        if (s < k_parts) sum += sums[s * kTileRows * kGemvTokens];
      }
      float scale = header().token_scales[token];
      if (is_native()) scale *= header().input_scales[token];
      const float value = scale_and_bias(sum, terms_, scale);
      const bool live = token < tokens_;
      if (matrix_.epilogue == Epilogue::kAddToResidual) {
        if (pair > k_part_ && live) residual = matrix_.residual[at];
        add_to_residual(residual + widen(round_to_bf16(value)), at, token, live);
      } else {
        store(value, at, live);
      }
      at += 2 * k_parts * matrix_.out_stride;
    }
  }

  // The first half of RMSNorm, with the bits of the normalize kernel. The reader adds up the groups' squares.
  __device__ void add_to_residual(float sum, int at, int token, bool live) const {
    static_assert(kNormGroup == kTileRows);
    if (live) {
      matrix_.residual[at] = sum;
      static_cast<Bf16*>(matrix_.out)[at] = round_to_bf16(sum * norm_weight_);
    }
    const float squares = warp_sum<1, kNormGroup / 2>(sum * sum);
    if (live && lane_ % 16 == 0) matrix_.square_sums[token * matrix_.shape.row_tiles + row_tile()] = squares;
  }

  __device__ void store(float value, int at, bool live) const {
    const float up = __shfl_xor_sync(kFullWarp, value, 8);
    const Bf16 activation =
        round_to_bf16(matrix_.epilogue == Epilogue::kGated ? apply_gate(value, up, matrix_.gate) : value);
    if (live && matrix_.epilogue == Epilogue::kFloat) static_cast<float*>(matrix_.out)[at] = value;
    if (live && matrix_.epilogue != Epilogue::kFloat) static_cast<Bf16*>(matrix_.out)[at] = activation;
  }

  const GemvMemory& memory_;
  const GemvMatrix& matrix_;
  const GemvPlan& plan_;
  uint8_t* const shared_;
  RingCursor& cursor_;
  const int lane_ = threadIdx.x % 32;
  const int warp_;
  const int block_tile_;
  const int k_part_;
  int item_;

  int column_;  // the first that this lane fetches of each chunk
  const Bf16* source_;
  uint32_t chunk_;

  RowTerms terms_;
  float norm_weight_;
  int tokens_;  // 0 if this lane writes nothing
  int at_;
};

}  // namespace lockstep::cuda
