// The epilogue of the fused GEMV for several tokens. It works in columns: a column is what the 32 lanes hold of one
// token each, for rows g and g + 8. Lane 4 g + t has token 8 (c / 2) + 2 t + c % 2 of column c. With several split-K
// parts, each warp leaves its sums in shared memory. A row tile's warps then share out the columns, and add the parts
// first to last.
//
// A lone warp takes several cycles for each instruction, and the whole GPU waits for these. So `prepare` loads
// and works out all that it can while the blocks are still at the grid barrier.
#pragma once

#include <type_traits>

#include "backend/cuda/gemm/gemv_ring.cuh"
#include "backend/cuda/moe/exchange.cuh"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

struct alignas(16) GemvRows {
  RowTerms terms[kTileRows];
  float norm_weights[kTileRows];
};

struct GemvHeader : RingBarriers {
  float token_scales[2 * kTokenTile];
  float input_scales[2 * kTokenTile];  // of quantised inputs
  GemvRows rows[kMmaWarps];
};
static_assert(sizeof(GemvHeader) <= kGemvHeaderBytes);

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
  __device__ void load_residual(const GemvMatrix& matrix, uint32_t column) {
    const uint32_t token = token_of(column);
    residual_ = {};
    if (matrix.epilogue != Epilogue::kAddToResidual || token >= matrix.tokens || output_ >= matrix.outputs) return;
    const float* from = matrix.residual + (token * matrix.out_stride + output_);
    residual_ = {from[0], from[8]};
  }

  __device__ static uint32_t traded_at(int item, int warp) {
    return (item * kMmaWarps + warp) * kTokenTiles * 32 + lane();
  }

  // Sends the warp's sums as exchange.cuh does, and replaces them by those sent to it. The one reader of a word clears
  // it for the next launch.
  __device__ static void trade_sums(uint4* sent, uint4* received, float (&sums)[kTokenTiles][4]) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) send_unit(sent + 32 * tile, sums[tile]);
    uint4 units[kTokenTiles];
    int polls = 0;
#pragma unroll 1
    do {
      if (++polls == kMostPolls) __trap();
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) poll_unit(units[tile], received + 32 * tile);
    } while (!__all_sync(kFullWarp, has_arrived(units[0]) & has_arrived(units[kTokenTiles - 1])));
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      received[32 * tile] = {};
      const uint32_t words[4] = {units[tile].x, units[tile].y, units[tile].z, units[tile].w};
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[tile][i] = __uint_as_float(~words[i]);
    }
  }

  __device__ static void leave_sums(uint8_t* shared, int warp, const float (&sums)[kTokenTiles][4]) {
#pragma unroll
    for (int column = 0; column < kColumns; ++column) *column_at(shared, warp, column) = column_of(sums, column);
  }

  __device__ void finish(const GemvMatrix& matrix, uint8_t* shared, int warp, int k_part, bool is_native,
                         const float (&sums)[kTokenTiles][4]) const {
    const auto as = [&]<Epilogue kKind>(std::integral_constant<Epilogue, kKind>) {
      finish_as<kKind>(matrix, shared, warp, k_part, is_native, sums);
    };
    using enum Epilogue;
    wait_for_async_copies();
    __syncwarp();
    if (matrix.epilogue == kAddToResidual) return as(std::integral_constant<Epilogue, kAddToResidual>());
    if (matrix.epilogue == kGated) return as(std::integral_constant<Epilogue, kGated>());
    if (matrix.epilogue == kFloat) return as(std::integral_constant<Epilogue, kFloat>());
    as(std::integral_constant<Epilogue, kActivation>());
  }

 private:
  // What all of a lane's columns need, loaded once.
  struct Target {
    void* out;
    uint32_t stride;
    uint32_t tokens;  // 0 if the lane has no output
    bool has_lower;
    RowTerms terms[2];
  };

  __device__ static uint32_t lane() { return threadIdx.x % 32; }
  __device__ static uint32_t token_of(uint32_t column) { return column / 2 * kTokenTile + lane() % 4 * 2 + column % 2; }
  __device__ static float2 column_of(const float (&sums)[kTokenTiles][4], int column) {
    return {sums[column / 2][column % 2], sums[column / 2][column % 2 + 2]};
  }
  __device__ static float2* column_at(uint8_t* shared, int warp, int column) {
    return reinterpret_cast<float2*>(shared + kGemvHeaderBytes) + (warp * kColumns + column) * 32 + lane();
  }

  template <Epilogue kKind>
  __device__ void finish_as(const GemvMatrix& matrix, uint8_t* shared, int warp, int k_part, bool is_native,
                            const float (&sums)[kTokenTiles][4]) const {
    const GemvHeader& header = *reinterpret_cast<const GemvHeader*>(shared);
    const GemvRows& rows = header.rows[warp];
    const int k_parts = matrix.shape.k_parts;
    const Target target = {matrix.out,
                           static_cast<uint32_t>(matrix.out_stride),
                           static_cast<uint32_t>(matrix.tokens) & (output_ < matrix.outputs ? UINT32_MAX : 0),
                           output_ + 8 < matrix.outputs,
                           {rows.terms[lane() / 4], rows.terms[lane() / 4 + 8]}};
    const auto finish_column = [&](uint32_t column, float2 sum) {
      const uint32_t token = token_of(column);
      float scale = header.token_scales[token];
      if (is_native) scale *= header.input_scales[token];
      const float2 values = {scale_and_bias(sum.x, target.terms[0], scale),
                             scale_and_bias(sum.y, target.terms[1], scale)};
      if constexpr (kKind == Epilogue::kAddToResidual) {
        add_to_residual(matrix, target, rows, values, token, column == k_part);
      } else {
        store<kKind>(target, matrix.gate, values, token);
      }
    };
    if (k_parts == 1) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column) finish_column(column, column_of(sums, column));
      return;
    }
#pragma unroll 1
    for (uint32_t column = k_part; column < kColumns; column += k_parts) {
      const float2* parts = column_at(shared, warp - k_part, column);
      float2 loaded[kMaxKParts] = {};
#pragma unroll
      for (int part = 0; part < kMaxKParts; ++part) {
        if (part < 2 || part < k_parts) loaded[part] = parts[32 * kColumns * part];
      }
      float2 sum = loaded[0];
#pragma unroll
      for (int part = 1; part < kMaxKParts; ++part) {
        if (part < 2 || part < k_parts) sum = {sum.x + loaded[part].x, sum.y + loaded[part].y};
      }
      finish_column(column, sum);
    }
  }

  // The first half of RMSNorm, with the bits of the normalize kernel. The reader adds up the groups' squares.
  __device__ void add_to_residual(const GemvMatrix& matrix, const Target& target, const GemvRows& rows, float2 values,
                                  uint32_t token, bool is_loaded) const {
    static_assert(kNormGroup == kTileRows);
    const uint32_t at = token * target.stride + output_;
    const bool is_live = token < target.tokens;
    float* residual = matrix.residual + at;
    Bf16* out = static_cast<Bf16*>(target.out) + at;
    float* square_sum =
        matrix.square_sums + (token * matrix.shape.row_tiles + static_cast<uint32_t>(output_) / kTileRows);
    const float2 weights = {rows.norm_weights[lane() / 4], rows.norm_weights[lane() / 4 + 8]};
    const float2 old = is_live && !is_loaded ? float2{residual[0], residual[8]} : residual_;
    const float upper = old.x + widen(round_to_bf16(values.x));
    const float lower = old.y + widen(round_to_bf16(values.y));
    const float squares = warp_sum<4, 16>(upper * upper) + warp_sum<4, 16>(lower * lower);
    if (!is_live) return;
    out[0] = round_to_bf16(upper * weights.x);
    out[8] = round_to_bf16(lower * weights.y);
    residual[0] = upper;
    residual[8] = lower;
    if (lane() < 4) *square_sum = squares;
  }

  template <Epilogue kKind>
  __device__ void store(const Target& target, const GateCurve& gate, float2 values, uint32_t token) const {
    const uint32_t at = token * target.stride + output_;
    const bool is_live = token < target.tokens;
    if constexpr (kKind == Epilogue::kFloat) {
      float* out = static_cast<float*>(target.out) + at;
      if (is_live) out[0] = values.x;
      if (is_live && target.has_lower) out[8] = values.y;
    } else {
      Bf16* out = static_cast<Bf16*>(target.out) + at;
      const Bf16 first = round_to_bf16(kKind == Epilogue::kGated ? apply_gate(values.x, values.y, gate) : values.x);
      if (is_live) out[0] = first;
      if (kKind != Epilogue::kGated && is_live && target.has_lower) out[8] = round_to_bf16(values.y);
    }
  }

  float2 residual_ = {};
  int output_;  // of row g
};

}  // namespace lockstep::cuda
