// The delta rule's output norm and gate. A token's squares are added in quads, the four columns that a lane of
// ChunkStep::round_outputs gets, and the 32 quads are then added pairwise.
#pragma once

#include "backend/cuda/delta/chunk.cuh"

namespace lockstep::cuda {

// The FP16 outputs of eight tokens: [token][quad]. The padding avoids bank conflicts.
using StagedOutputs = uint2[8][kDeltaHeadSize / 4 + 4];

__device__ inline uint2* staged_place(StagedOutputs& staged, int tile) {
  return &staged[threadIdx.x % 32 / 4][4 * tile + threadIdx.x % 4];
}

// A lane's kQuads quads of a token. With one, a warp finishes a token soonest; with four, in the fewest instructions.
template <bool kPerChannel, int kQuads>
class DeltaOutputs {
 public:
  static constexpr int kTokenLanes = 32 / kQuads;

  // The lane's BF16 values of a row: the first pair of each quad, and 8 columns further on the second.
  struct Values {
    alignas(4 * kQuads) uint32_t pairs[2][kQuads];
  };

  __device__ explicit DeltaOutputs(const DeltaHead<kPerChannel>& head) : head_(head) {}

  __device__ void load_weights() {
    const auto* pairs = reinterpret_cast<const float2*>(head_.args.output_norm.weight + column_);
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const float2 first = __ldg(pairs + q);
      const float2 second = __ldg(pairs + q + 4);
      weights_[q] = {first.x, first.y, second.x, second.y};
    }
  }

  __device__ Values load_gates(int position) const {
    const DeltaColumns& z = head_.args.z;
    const Bf16* row = z.first + head_.row(position) * z.stride + head_.index * kDeltaHeadSize + column_;
    Values gates{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!head_.is_fresh(position)) continue;
      *reinterpret_cast<Words*>(gates.pairs[half]) = __ldcg(reinterpret_cast<const Words*>(row + 8 * half));
    }
    return gates;
  }

  // Called by a whole warp. `staged` is the token's row.
  __device__ Values finish(const uint2* staged, const Values& gates) const {
    constexpr float kQueryScale = 0.08838834764831845F;  // 1 / sqrt(128)
    constexpr float kMeanScale = 1.0F / (kDeltaHeadSize * kDeltaHeadSize);
    struct alignas(kQuads == 1 ? 8 : 16) Quads {
      uint2 quads[kQuads];
    };
    const Quads own = *reinterpret_cast<const Quads*>(staged + first_quad_);
    float4 x[kQuads];
    float squares[kQuads];
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const float2 first = unpack_f16(own.quads[q].x);
      const float2 second = unpack_f16(own.quads[q].y);
      x[q] = {first.x, first.y, second.x, second.y};
      squares[q] = square_sum(x[q]);
    }
    float sum = squares[0];
    if constexpr (kQuads == 4) sum = (squares[0] + squares[1]) + (squares[2] + squares[3]);
    sum = warp_sum<1, kTokenLanes / 2>(sum);
    // An infinite sum gives NaN, as in inverse_rms.
    const float scale = fmaf(0, sum, kQueryScale * fast_rsqrt(fmaf(sum, kMeanScale, head_.args.output_norm.epsilon)));
    Values results;
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const float4 half = widen(uint2{gates.pairs[0][q], gates.pairs[1][q]}) * 0.5F;
      const float4 gate{activated(half.x), activated(half.y), activated(half.z), activated(half.w)};
      const uint2 packed = narrow(x[q] * weights_[q] * gate * scale);
      results.pairs[0][q] = packed.x;
      results.pairs[1][q] = packed.y;
    }
    return results;
  }

  // Leaves out a token that is not among the step's rows.
  __device__ void store(int position, const Values& results) const {
    const DeltaArgs& args = head_.args;
    Bf16* row = args.out + head_.row(position) * args.out_stride + head_.index * kDeltaHeadSize + column_;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!head_.is_fresh(position)) continue;
      *reinterpret_cast<Words*>(row + 8 * half) = *reinterpret_cast<const Words*>(results.pairs[half]);
    }
  }

 private:
  static_assert(kQuads == 1 || kQuads == 4);
  using Words = std::conditional_t<kQuads == 1, uint32_t, uint4>;

  // The sigmoid or SiLU of twice `half`.
  __device__ float activated(float half) const {
    const float factor = kPerChannel || head_.args.shape.sigmoid_gate ? 0.5F : half;
    return fmaf(factor, fast_tanh(half), factor);
  }

  const DeltaHead<kPerChannel>& head_;
  const int first_quad_ = threadIdx.x % kTokenLanes * kQuads;
  const int column_ = first_quad_ / 4 * 16 + first_quad_ % 4 * 2;
  float4 weights_[kQuads];
};

}  // namespace lockstep::cuda
