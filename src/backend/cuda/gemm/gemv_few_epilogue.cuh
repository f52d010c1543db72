// The epilogue of the fused GEMV for few tokens. It has warps of its own, in which eight threads take a row tile, each
// its rows g and g + 8. If an item has few row tiles, several such teams share out the tokens of one. The whole GPU
// waits for what follows the sums, so all else is loaded and worked out while they are multiplied.
#pragma once

#include "backend/cuda/gemm/gemv_handover.cuh"
#include "backend/cuda/gemm/token_scales.cuh"

namespace lockstep::cuda {

inline constexpr int kTeamThreads = kTileRows / 2;
inline constexpr int kEpilogueThreads = kMmaWarps * kTeamThreads;

// Rows g and g + 8 of each multiplying warp.
template <int kTokens>
using FewSums = float2[kMmaWarps][kTokens][kTeamThreads];

template <int kTokens>
class FewEpilogue {
 public:
  __device__ FewEpilogue(const GemvMatrix& matrix, int item) : matrix_(matrix) {
    const int team = (threadIdx.x - kMmaThreads) / kTeamThreads;
    const int block_tiles = matrix.plan.block_row_tiles;
    const int block_tile = kTokens == 1 ? team : team % block_tiles;
    const int row_tile = item * block_tiles + block_tile;
    if (kTokens > 1) {
      first_token_ = team / block_tiles;
      teams_ = kMmaWarps / block_tiles;
    }
    const bool has_rows = team < teams_ * block_tiles && row_tile < matrix.shape.row_tiles;
    const int row = (has_rows ? row_tile * kTileRows : 0) + g();
    const int output = kind() == Epilogue::kGated ? row_tile * kTeamThreads + g() : row;
    const int at = first_token_ * matrix.out_stride + output;
    first_warp_ = has_rows ? block_tile * matrix.shape.k_parts : 0;
    outputs_left_ = has_rows ? matrix.outputs - output : 0;
    terms_[0] = matrix.row_terms[row];
    terms_[1] = matrix.row_terms[row + 8];
    if (kind() == Epilogue::kAddToResidual) norm_weights_ = {matrix.norm_weight[row], matrix.norm_weight[row + 8]};
    out_ = static_cast<Bf16*>(matrix.out) + (kind() == Epilogue::kFloat ? 2 * at : at);
    handed_ = kTokens > 1 || matrix.handed_out == nullptr ? nullptr : matrix.handed_out + output;
    residual_ = matrix.residual + at;
    square_sum_ = matrix.square_sums + first_token_ * matrix.shape.row_tiles + row_tile;
    // Otherwise the compiler puts these off until they are used.
    asm volatile("" : "+l"(out_), "+l"(handed_), "+l"(residual_), "+l"(square_sum_));
    asm volatile("" : "+r"(first_warp_), "+r"(outputs_left_));
    __builtin_assume(__isGlobal(out_));
    __builtin_assume(__isGlobal(residual_));
    __builtin_assume(__isGlobal(square_sum_));
    if (kind() == Epilogue::kAddToResidual && is_live(0)) first_residual_ = {residual_[0], residual_[8]};
    static_assert(kTokens <= 32 / kScaleLanes);
    token_scale_ =
        token_scale_by_eight(matrix.token_scales, min(static_cast<int>(threadIdx.x) % 32 / kScaleLanes, tokens() - 1));
  }

  __device__ void finish(const FewSums<kTokens>& sums) const {
#pragma unroll 1
    for (int later = 0; later < tokens(); later += teams_) {
      const int token = min(first_token_ + later, kTokens - 1);
      const float scale = kTokens == 1 ? token_scale_ : __shfl_sync(kFullWarp, token_scale_, kScaleLanes * token);
      const float2 sum = add_parts(&sums[first_warp_][token][g()]);
      const float2 values = {scale_and_bias(sum.x, terms_[0], scale), scale_and_bias(sum.y, terms_[1], scale)};
      if (kind() == Epilogue::kAddToResidual) {
        add_to_residual(values, later);
      } else if (is_live(later)) {
        store(values, later);
      }
    }
  }

 private:
  __device__ static int g() { return threadIdx.x % kTeamThreads; }
  __device__ Epilogue kind() const { return matrix_.epilogue; }
  __device__ int tokens() const { return kTokens == 1 ? 1 : matrix_.tokens; }
  // Here and below, `later` counts from the team's first token.
  __device__ bool is_live(int later) const { return outputs_left_ > 0 && first_token_ + later < tokens(); }

  __device__ float2 add_parts(const float2* first) const {
    float2 parts[kMaxKParts] = {*first};
#pragma unroll
    for (int part = 1; part < kMaxKParts; ++part) {
      if (part < matrix_.shape.k_parts) parts[part] = first[part * kTokens * kTeamThreads];
    }
    float2 sum = parts[0];
#pragma unroll
    for (int part = 1; part < kMaxKParts; ++part) {
      if (part < matrix_.shape.k_parts) sum = {sum.x + parts[part].x, sum.y + parts[part].y};
    }
    return sum;
  }

  __device__ void store_activation(float value, int later, int row) const {
    if (kTokens == 1 && handed_ != nullptr) hand_over(handed_ + row, round_to_bf16(value));
    out_[later * matrix_.out_stride + row] = round_to_bf16(value);
  }

  __device__ void store(float2 values, int later) const {
    if (kind() == Epilogue::kGated) return store_activation(apply_gate(values.x, values.y, matrix_.gate), later, 0);
    if (kind() == Epilogue::kFloat) {
      float* out = reinterpret_cast<float*>(out_) + later * matrix_.out_stride;
      out[0] = values.x;
      if (outputs_left_ > 8) out[8] = values.y;
    } else {
      store_activation(values.x, later, 0);
      if (outputs_left_ > 8) store_activation(values.y, later, 8);
    }
  }

  // The first half of RMSNorm, with the bits of the normalize kernel. The reader adds up the groups' squares.
  __device__ void add_to_residual(float2 values, int later) const {
    static_assert(kNormGroup == kTileRows);
    float* residual = residual_ + later * matrix_.out_stride;
    const float2 old = later > 0 && is_live(later) ? float2{residual[0], residual[8]} : first_residual_;
    const float upper = old.x + widen(round_to_bf16(values.x));
    const float lower = old.y + widen(round_to_bf16(values.y));
    if (is_live(later)) {
      store_activation(upper * norm_weights_.x, later, 0);
      store_activation(lower * norm_weights_.y, later, 8);
      residual[0] = upper;
      residual[8] = lower;
    }
    const float squares = warp_sum<1, kTeamThreads / 2>(upper * upper) + warp_sum<1, kTeamThreads / 2>(lower * lower);
    if (is_live(later) && g() == 0) square_sum_[later * matrix_.shape.row_tiles] = squares;
  }

  const GemvMatrix& matrix_;
  int first_token_ = 0;
  int teams_ = 1;  // of each row tile
  int first_warp_;
  int outputs_left_;   // from that of row g on
  float token_scale_;  // each kScaleLanes lanes have that of another token
  RowTerms terms_[2];
  float2 norm_weights_ = {};
  float2 first_residual_ = {};
  Bf16* out_;
  Bf16* handed_;
  float* residual_;
  float* square_sum_;
};

}  // namespace lockstep::cuda
