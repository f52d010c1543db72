// A head's inputs on their way from the step's rows and the slot's ring, through the convolution, and back to the ring.
#pragma once

#include "backend/cuda/delta/decays.cuh"

namespace lockstep::cuda {

inline constexpr int kEarlierRows = kConvTaps - 1;

// One column of a head's raw inputs. Positions before the run's first lie in the slot, in a ring of kRows rows that are
// kWidth apart, and the others in the step's rows. Loads pass L1 by: it may hold what the rows were before their kernel
// ended.
template <int kRows, int kWidth>
class InputColumn {
 public:
  __device__ InputColumn(const DeltaRun& run, const DeltaColumns& columns, int column, Bf16* ring)
      : run_(run), rows_(columns.first + column), ring_(ring), stride_(columns.stride) {}

  __device__ const Bf16* in_step(int position) const { return rows_ + int64_t{step_row(position)} * stride_; }
  __device__ Bf16* in_ring(uint32_t position) const { return ring_ + position % kRows * kWidth; }
  // Selects the terms, since the compiler would branch between two whole addresses.
  __device__ const Bf16* at(int position) const {
    const bool is_old = position < run_.position;
    const int row = is_old ? static_cast<uint32_t>(position) % kRows : step_row(position);
    return (is_old ? ring_ : rows_) + int64_t{row} * (is_old ? kWidth : stride_);
  }

  // A position without a token reads as zero.
  template <class Value>
  __device__ Value load(int position) const {
    const auto* from = reinterpret_cast<const Value*>(at(position));
    return static_cast<uint32_t>(position) < run_.end ? __ldcg(from) : Value{};
  }
  template <class Value>
  __device__ Value load_old(int position) const {
    const auto* from = reinterpret_cast<const Value*>(in_ring(position));
    return position >= 0 ? __ldcg(from) : Value{};
  }
  template <class Value>
  __device__ Value load_fresh(int position) const {
    return __ldcg(reinterpret_cast<const Value*>(in_step(position)));
  }
  template <class Value>
  __device__ void keep(int position, const Value& value) const {
    *reinterpret_cast<Value*>(in_ring(position)) = value;
  }

 private:
  __device__ int step_row(int position) const { return position + (run_.first_row - run_.position); }

  const DeltaRun& run_;
  const Bf16* rows_;
  Bf16* ring_;
  int stride_;
};

using RecentColumn = InputColumn<kDeltaRecentRows, 2 * kDeltaHeadSize>;
template <bool kPerChannel>
using RingColumn = InputColumn<kDeltaRingRows, delta_ring_parts(kPerChannel) * kDeltaHeadSize>;
using ScalarColumn = InputColumn<kDeltaRingRows, 2>;

// Of q or k.
template <bool kPerChannel>
__device__ RecentColumn recent_column(const DeltaHead<kPerChannel>& head, int part, int column) {
  const int first = (part * head.args.shape.key_heads + head.key_index()) * kDeltaHeadSize;
  return {head.run, head.args.qkv, first + column, &head.slot().recent[0][part][column]};
}

template <bool kPerChannel>
__device__ RingColumn<kPerChannel> value_column(const DeltaHead<kPerChannel>& head, int column) {
  return {head.run, head.args.qkv, head.first_channel(kValuePart) + column, &head.slot().ring[0][1][column]};
}

__device__ inline RingColumn<true> decay_column(const DeltaHead<true>& head, int column) {
  return {head.run, head.args.a, head.index * kDeltaHeadSize + column, &head.slot().ring[0][2][column]};
}

// KDA has no scalar a, and gets a value that nothing uses.
template <bool kPerChannel>
__device__ ScalarColumn scalar_column(const DeltaHead<kPerChannel>& head, bool is_b) {
  return {head.run, is_b ? head.args.b : head.args.a, head.index, &head.slot().scalars[0][is_b ? 1 : 0]};
}

template <bool kPerChannel>
__device__ uint16_t* kept_key(const DeltaHead<kPerChannel>& head, uint32_t position) {
  return head.slot().ring[position % kDeltaRingRows][0];
}

template <bool kPerChannel>
__device__ const float4* taps_of(const DeltaHead<kPerChannel>& head, int part) {
  return reinterpret_cast<const float4*>(head.args.conv) + head.first_channel(part);
}

__device__ inline float convolve(float4 taps, const float* inputs) {
  return fmaf(taps.w, inputs[3], fmaf(taps.z, inputs[2], fmaf(taps.y, inputs[1], taps.x * inputs[0])));
}

// A warp convolves q or k, applies SiLU, and scales each token to length 1. A lane has four channels.
class RowConvolution {
 public:
  template <bool kPerChannel>
  __device__ RowConvolution(const DeltaHead<kPerChannel>& head, int part) {
#pragma unroll
    for (int c = 0; c < 4; ++c) taps_[c] = __ldg(taps_of(head, part) + 4 * lane_ + c);
  }

  __device__ uint2 apply(const uint2 (&inputs)[kConvTaps]) const {
    float4 x[1];
    activate(inputs, x);
    return scaled(x[0], inverse_length(warp_sum<8, 8>(warp_sum<16, 16>(square_sum(x[0])))));
  }

  // Four tokens, with the same bits. Each group of eight lanes ends up with one token's sum, which halves the shuffles.
  __device__ void apply(const uint2 (&inputs)[kEarlierRows + 4], uint2 (&rows)[4]) const {
    float4 x[4];
    activate(inputs, x);
    const auto halve = [&](float low, float high, int bit) {
      const bool is_high = (lane_ & bit) != 0;
      return (is_high ? high : low) + __shfl_xor_sync(kFullWarp, is_high ? low : high, bit);
    };
    const float even = halve(square_sum(x[0]), square_sum(x[2]), 16);
    const float odd = halve(square_sum(x[1]), square_sum(x[3]), 16);
    const float scale = inverse_length(halve(even, odd, 8));
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i] = scaled(x[i], __shfl_sync(kFullWarp, scale, 8 * i));
  }

 private:
  template <int kTokens>
  __device__ void activate(const uint2 (&inputs)[kEarlierRows + kTokens], float4 (&x)[kTokens]) const {
    const auto channel = [&](int c, float float4::*member) {
      float column[kEarlierRows + kTokens];
#pragma unroll
      for (int i = 0; i < kEarlierRows + kTokens; ++i) column[i] = widen(inputs[i]).*member;
#pragma unroll
      for (int i = 0; i < kTokens; ++i) x[i].*member = silu_from_half(0.5F * convolve(taps_[c], &column[i]));
    };
    channel(0, &float4::x);
    channel(1, &float4::y);
    channel(2, &float4::z);
    channel(3, &float4::w);
  }

  // From the sums of eight lanes.
  __device__ static float inverse_length(float sum) { return fast_rsqrt(warp_sum<1, 4>(sum) + 1e-6F); }
  __device__ static uint2 scaled(float4 x, float scale) {
    return {pack_f16(x.x * scale, x.y * scale), pack_f16(x.z * scale, x.w * scale)};
  }

  const int lane_ = threadIdx.x % 32;
  float4 taps_[4];
};

// A warp's part of a chunk's a and b: lane i has the a of token i, and lane 16 + i its b.
template <bool kPerChannel>
class ScalarInputs {
 public:
  // Reads only weights.
  __device__ explicit ScalarInputs(const DeltaHead<kPerChannel>& head)
      : head_(head),
        column_(scalar_column(head, is_b_)),
        rate_(kPerChannel ? 0 : __ldg(head.args.decay_rate + head.index)),
        bias_(kPerChannel ? 0 : __ldg(head.args.decay_bias + head.index)) {}

  __device__ void load(int chunk) {
    position_ = chunk + threadIdx.x % kDeltaChunk;
    input_ = column_.load<Bf16>(position_);
  }
  __device__ void keep() const {
    if (head_.keeps(position_)) column_.keep(position_, input_);
  }

  // A token past the run's end writes nothing and decays nothing.
  __device__ void write_betas(float (&betas)[kDeltaChunk]) const {
    const float beta = head_.has(position_) ? sigmoid(widen(input_)) : 0;
    if (is_b_) betas[threadIdx.x % kDeltaChunk] = beta;
  }
  __device__ float decay() const {
    float decay[1] = {widen(input_) + bias_};
    to_decays(decay, rate_, head_.args.shape.decay_floor);
    return head_.has(position_) ? decay[0] : 1;
  }

 private:
  const DeltaHead<kPerChannel>& head_;
  const bool is_b_ = threadIdx.x % 32 >= kDeltaChunk;
  const ScalarColumn column_;
  const float rate_;
  const float bias_;
  int position_ = 0;
  Bf16 input_ = 0;
};

// KDA's a, for a warp's kTiles tiles of 16 key channels, each laid out as a left operand. Gated DeltaNet has none.
template <bool kPerChannel, int kTiles>
class ChannelInputs {
 public:
  __device__ ChannelInputs(const DeltaHead<kPerChannel>& /*head*/, int /*first_tile*/) {}
  __device__ void load(int /*chunk*/) {}
};

template <int kTiles>
class ChannelInputs<true, kTiles> {
 public:
  __device__ ChannelInputs(const DeltaHead<true>& head, int first_tile)
      : head_(head), first_tile_(first_tile), channel_(16 * first_tile + threadIdx.x % 4 * 2) {}

  __device__ void load(int chunk) {
    position_ = chunk + threadIdx.x % 32 / 4;
    rate_ = __ldg(head_.args.decay_rate + head_.index);
    const float* bias = head_.args.decay_bias + head_.index * kDeltaHeadSize + channel_;
#pragma unroll
    for (int r = 0; r < 4 * kTiles; ++r) {
      const auto* from = reinterpret_cast<const uint32_t*>(decay_column(head_, channel_).at(position(r)) + r / 2 * 8);
      inputs_[r] = head_.has(position(r)) ? __ldcg(from) : 0;
      if (r % 2 == 0) bias_[r / 2] = __ldg(reinterpret_cast<const float2*>(bias + r / 2 * 8));
    }
  }

  __device__ void multiply(const ChannelProducts& products, PreparedChunk<true>& chunk) const {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      float decays[8];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        decays[2 * r] = low_bf16(inputs_[4 * i + r]) + bias_[2 * i + r / 2].x;
        decays[2 * r + 1] = high_bf16(inputs_[4 * i + r]) + bias_[2 * i + r / 2].y;
      }
      to_decays(decays, rate_, head_.args.shape.decay_floor);
#pragma unroll
      for (int e = 0; e < 8; ++e) decays[e] = head_.has(position(e / 2)) ? decays[e] : 1;
      products.multiply_channels(first_tile_ + i, decays, chunk);
    }
  }

  __device__ void keep() const {
#pragma unroll
    for (int r = 0; r < 4 * kTiles; ++r) {
      auto* to = reinterpret_cast<uint32_t*>(decay_column(head_, channel_).in_ring(position(r)) + r / 2 * 8);
      if (head_.keeps(position(r))) *to = inputs_[r];
    }
  }

 private:
  __device__ int position(int r) const { return position_ + r % 2 * 8; }

  const DeltaHead<true>& head_;
  const int first_tile_;
  const int channel_;
  int position_;
  float rate_;
  float2 bias_[2 * kTiles];
  uint32_t inputs_[4 * kTiles];
};

// Some columns of a chunk's v, after the rows before it that the convolution reads. The padding avoids bank conflicts.
template <int kColumns>
using ValueWindow = Bf16[kEarlierRows + kDeltaChunk][kColumns + 8];

// A warp convolves the 16 value columns of its own tile of the state, straight into the layout of its sums.
class ValueConvolution {
 public:
  template <bool kPerChannel>
  __device__ void load_taps(const DeltaHead<kPerChannel>& head, int tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      taps_[half] = __ldg(taps_of(head, kValuePart) + 16 * tile + 8 * half + threadIdx.x % 32 / 4);
    }
  }

  template <int kRows, int kStride>
  __device__ void apply(const Bf16 (&window)[kRows][kStride], int first_column, TileSums& values) const {
    // A lane's pair of tokens needs five rows: two pairs, and the second half of the pair that starts at the fourth.
    const uint32_t address = shared_address(&window[0][first_column] + tile_lane_offset(threadIdx.x % 32, kStride));
    uint32_t first[4];
    uint32_t second[4];
    uint32_t last[4];
    load_matrices_transposed(first, address);
    load_matrices_transposed(second, address + 2 * sizeof(window[0]));
    load_matrices_transposed(last, address + 3 * sizeof(window[0]));
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const float inputs[] = {low_bf16(first[r]), high_bf16(first[r]), low_bf16(second[r]), high_bf16(second[r]),
                              high_bf16(last[r])};
#pragma unroll
      for (int i = 0; i < 2; ++i)
        values[r / 2][r % 2 * 2 + i] = silu_from_half(convolve(taps_[r % 2] * 0.5F, &inputs[i]));
    }
  }

 private:
  float4 taps_[2];
};

}  // namespace lockstep::cuda
