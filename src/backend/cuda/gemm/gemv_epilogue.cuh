// The epilogue of the fused GEMV. Each warp leaves the sums of its split-K part in shared memory, in columns: a column
// is what the 32 lanes hold of one token each, for rows g and g + 8. Lane 4 g + t has token 8 (c / 2) + 2 t + c % 2 of
// column c. A row tile's warps then share out the columns, and add the parts first to last.
//
// A lone warp takes several cycles for each instruction, and the whole GPU waits for these. So `prepare` loads
// and works out all that it can while the blocks are still at the grid barrier.
#pragma once

#include "backend/cuda/gemm/gemv_ring.cuh"
#include "backend/cuda/moe/exchange.cuh"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

template <int kTokenTiles>
class GemvEpilogue {
 public:
  static constexpr int kColumns = 2 * kTokenTiles;

  // A warp with no rows has `row_tile` past the last. The rows' terms wait in shared memory: in registers they would
  // be spilled, and a spilled value takes a trip to L2 after each barrier.
  __device__ void prepare(const GemvMatrix& matrix, GemvRows& rows, int row_tile) {
    const bool has_rows = row_tile < matrix.shape.row_tiles;
    const int row = row_tile * kTileRows;
    __syncwarp();
    if (has_rows && lane() < kTileRows / 2) {
      async_copy(shared_address(rows.terms + 2 * lane()), matrix.row_terms + row + 2 * lane());
    }
    if (has_rows && lane() < kTileRows / 4 && matrix.epilogue == Epilogue::kAddToResidual) {
      async_copy(shared_address(rows.norm_weights + 4 * lane()), matrix.norm_weight + row + 4 * lane());
    }
    commit_async_copies();
    output_ = has_rows ? (matrix.epilogue == Epilogue::kGated ? row / 2 : row) + lane() / 4 : matrix.outputs;
  }

  // Before the multiplication, for the warp's first column.
  __device__ void load_residual(const GemvMatrix& matrix, int column) {
    const int token = token_of(column);
    if (matrix.epilogue != Epilogue::kAddToResidual || !is_live(matrix, token)) return;
    const float* from = matrix.residual + (token * matrix.out_stride + output_);
    residual_ = {from[0], from[8]};
  }

  __device__ static int traded_at(int item, int warp) { return (item * kMmaWarps + warp) * kTokenTiles * 32 + lane(); }

  // Sends the warp's sums as exchange.cuh does, and replaces them by those sent to it. The one reader of a word clears
  // it for the next launch.
  __device__ static void trade_sums(const GemvMatrix& matrix, int sent, int received, float (&sums)[kTokenTiles][4]) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) send_unit(matrix.traded_sums + sent + 32 * tile, sums[tile]);
    uint4* own = matrix.traded_sums + received;
    uint4 units[kTokenTiles] = {};
#pragma unroll 1
    for (int polls = 0; !has_arrived(units[0]) || !has_arrived(units[kTokenTiles - 1]); ++polls) {
      if (polls == kMostPolls) __trap();
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) poll_unit(units[tile], own + 32 * tile);
    }
    __syncwarp();
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      own[32 * tile] = {};
      const uint32_t words[4] = {units[tile].x, units[tile].y, units[tile].z, units[tile].w};
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[tile][i] = __uint_as_float(~words[i]);
    }
  }

  __device__ static void leave_sums(uint8_t* shared, int warp, const float (&sums)[kTokenTiles][4]) {
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      *column_at(shared, warp, column) = {sums[column / 2][column % 2], sums[column / 2][column % 2 + 2]};
    }
  }

  __device__ void finish(const GemvMatrix& matrix, uint8_t* shared, int warp, int k_part, bool is_native) {
    const GemvHeader& header = *reinterpret_cast<const GemvHeader*>(shared);
    const GemvRows& rows = header.rows[warp];
    const int k_parts = matrix.shape.k_parts;
    wait_for_async_copies();
    __syncwarp();
#pragma unroll 1
    for (int column = k_part; column / 2 * kTokenTile + column % 2 < matrix.tokens && column < kColumns;
         column += k_parts) {
      if (column > k_part) load_residual(matrix, column);
      const float2* parts = column_at(shared, warp - k_part, column);
      float2 sum = parts[0];
#pragma unroll
      for (int part = 1; part < kMaxKParts; ++part) {
        if (part < k_parts) sum = {sum.x + parts[32 * kColumns * part].x, sum.y + parts[32 * kColumns * part].y};
      }
      const int token = token_of(column);
      float scale = header.token_scales[token];
      if (is_native) scale *= header.input_scales[token];
      const float2 values = {scale_and_bias(sum.x, rows.terms[lane() / 4], scale),
                             scale_and_bias(sum.y, rows.terms[lane() / 4 + 8], scale)};
      if (matrix.epilogue == Epilogue::kAddToResidual) {
        add_to_residual(matrix, rows, values, token);
      } else if (is_live(matrix, token)) {
        store(matrix, values, token * matrix.out_stride + output_);
      }
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int token_of(int column) { return column / 2 * kTokenTile + lane() % 4 * 2 + column % 2; }
  __device__ bool is_live(const GemvMatrix& matrix, int token) const {
    return token < matrix.tokens && output_ < matrix.outputs;
  }
  __device__ static float2* column_at(uint8_t* shared, int warp, int column) {
    return reinterpret_cast<float2*>(shared + kGemvHeaderBytes) + (warp * kColumns + column) * 32 + lane();
  }

  // The first half of RMSNorm, with the bits of the normalize kernel. The reader adds up the groups' squares.
  __device__ void add_to_residual(const GemvMatrix& matrix, const GemvRows& rows, float2 values, int token) const {
    static_assert(kNormGroup == kTileRows);
    const int at = token * matrix.out_stride + output_;
    const float upper = residual_.x + widen(round_to_bf16(values.x));
    const float lower = residual_.y + widen(round_to_bf16(values.y));
    if (is_live(matrix, token)) {
      static_cast<Bf16*>(matrix.out)[at] = round_to_bf16(upper * rows.norm_weights[lane() / 4]);
      static_cast<Bf16*>(matrix.out)[at + 8] = round_to_bf16(lower * rows.norm_weights[lane() / 4 + 8]);
      matrix.residual[at] = upper;
      matrix.residual[at + 8] = lower;
    }
    const float squares = warp_sum<4, 16>(upper * upper) + warp_sum<4, 16>(lower * lower);
    if (is_live(matrix, token) && lane() < 4)
      matrix.square_sums[token * matrix.shape.row_tiles + output_ / kTileRows] = squares;
  }

  __device__ void store(const GemvMatrix& matrix, float2 values, int at) const {
    const bool has_lower = output_ + 8 < matrix.outputs;
    if (matrix.epilogue == Epilogue::kGated) {
      static_cast<Bf16*>(matrix.out)[at] = round_to_bf16(apply_gate(values.x, values.y, matrix.gate));
    } else if (matrix.epilogue == Epilogue::kFloat) {
      static_cast<float*>(matrix.out)[at] = values.x;
      if (has_lower) static_cast<float*>(matrix.out)[at + 8] = values.y;
    } else {
      static_cast<Bf16*>(matrix.out)[at] = round_to_bf16(values.x);
      if (has_lower) static_cast<Bf16*>(matrix.out)[at + 8] = round_to_bf16(values.y);
    }
  }

  float2 residual_ = {};
  int output_;  // of row g
};

}  // namespace lockstep::cuda
