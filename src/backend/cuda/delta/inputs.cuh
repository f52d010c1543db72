// A head's inputs on their way from the step's rows and the slot's ring, through the convolution, and back to the ring.
#pragma once

#include "backend/cuda/delta/chunk.cuh"

namespace lockstep::cuda {

inline constexpr int kEarlierRows = kConvTaps - 1;

// A chunk's inputs, after the rows before it that the convolution reads.
template <bool kPerChannel>
using InputWindow = Bf16[kEarlierRows + kDeltaChunk][kRingWidth<kPerChannel>];

// Moves rows of inputs with kDeltaThreads threads, of which each has 16 bytes of every fourth row.
template <bool kPerChannel>
class DeltaInputs {
 public:
  __device__ DeltaInputs(const DeltaHead<kPerChannel>& head, int thread)
      : head_(head), column_(thread % kRowThreads * 8), first_row_(thread / kRowThreads) {
    const int part = column_ / kDeltaHeadSize;
    source_ = part < 3 ? head.args.qkv : head.args.a;
    source_.first += (part < 3 ? head.first_channel(part) : head.index * kDeltaHeadSize) + column_ % kDeltaHeadSize;
  }

  // These two start to fill the window of the chunk at `position`: from the slot's ring, and from the step's rows.
  __device__ void request_old(InputWindow<kPerChannel>& window, int position) const {
    each_row(position - kEarlierRows, min(head_.run.position, position + kDeltaChunk), [&](int at) {
      async_copy(shared_address(in_window(window, position, at)), head_.ring(max(at, 0)) + column_, at >= 0);
    });
  }
  __device__ void request_fresh(InputWindow<kPerChannel>& window, int position, int end) const {
    each_row(max(position - kEarlierRows, head_.run.position), end,
             [&](int at) { async_copy(shared_address(in_window(window, position, at)), head_.at(source_, at)); });
  }

  // A token's b in the high half and, for Gated DeltaNet, its a in the low half.
  __device__ uint32_t load_scalars(int position) const {
    if (position < head_.run.position) return *kept_scalars(position);
    const uint32_t a = kPerChannel ? 0 : head_.at(head_.args.a, position)[head_.index];
    return a | uint32_t{head_.at(head_.args.b, position)[head_.index]} << 16;
  }

  // The first position whose inputs the next step needs. Writing from here overwrites nothing that this step reads.
  __device__ int first_kept() const { return max(head_.run.position, head_.run.new_boundary - kEarlierRows); }
  __device__ void keep_scalars(int position, uint32_t scalars) const { *kept_scalars(position) = scalars; }
  __device__ void keep_from_window(InputWindow<kPerChannel>& window, int position, int end) const {
    each_row(max(first_kept(), position), end, [&](int at) { keep(at, in_window(window, position, at)); });
  }
  __device__ void keep_from_rows() const {
    each_row(first_kept(), head_.run.end, [&](int at) { keep(at, head_.at(source_, at)); });
  }

 private:
  static constexpr int kRowThreads = 64;
  static constexpr int kFirstScalar = kRingWidth<kPerChannel> - 8;

  template <class Move>
  __device__ void each_row(int first, int end, Move move) const {
    if (column_ >= kFirstScalar) return;
#pragma unroll 1
    for (int at = first + first_row_; at < end; at += kDeltaThreads / kRowThreads) move(at);
  }
  __device__ Bf16* in_window(InputWindow<kPerChannel>& window, int position, int at) const {
    return &window[at - position + kEarlierRows][column_];
  }
  __device__ void keep(int position, const Bf16* from) const {
    *reinterpret_cast<uint4*>(head_.ring(position) + column_) = *reinterpret_cast<const uint4*>(from);
  }
  __device__ uint32_t* kept_scalars(int position) const {
    return reinterpret_cast<uint32_t*>(head_.ring(position) + kFirstScalar);
  }

  const DeltaHead<kPerChannel>& head_;
  const int column_;
  const int first_row_;
  DeltaColumns source_;
};

using ConvTaps = float4[3][4][32];  // [part][channel % 4][channel / 4]

template <bool kPerChannel>
__device__ void request_taps(const DeltaHead<kPerChannel>& head, ConvTaps& taps) {
  const int channel = threadIdx.x % kDeltaHeadSize;
  for (int part = threadIdx.x / kDeltaHeadSize; part < 3; part += kDeltaThreads / kDeltaHeadSize) {
    async_copy(shared_address(&taps[part][channel % 4][channel / 4]),
               head.args.conv + (head.first_channel(part) + channel) * kConvTaps);
  }
}

// A warp convolves two tokens of q, k or v, applies SiLU, and scales q and k to length 1. A token past `live` is zeros.
template <bool kPerChannel>
__device__ void convolve_pair(const InputWindow<kPerChannel>& window, const ConvTaps& taps, int part, int first,
                              int live, HeadRows& rows) {
  const int lane = threadIdx.x % 32;
  float4 inputs[kConvTaps + 1];
#pragma unroll
  for (int i = 0; i <= kConvTaps; ++i) inputs[i] = load_four(&window[first + i][part * kDeltaHeadSize + 4 * lane]);
  const auto channel = [&](int index, int token, float float4::*member) {
    const float4 weights = taps[part][index][lane];
    const float older = fmaf(weights.y, inputs[token + 1].*member, weights.x * (inputs[token].*member));
    return fmaf(weights.w, inputs[token + 3].*member, fmaf(weights.z, inputs[token + 2].*member, older));
  };
  float4 x[2];
#pragma unroll
  for (int token = 0; token < 2; ++token) {
    x[token] = silu(float4{channel(0, token, &float4::x), channel(1, token, &float4::y), channel(2, token, &float4::z),
                           channel(3, token, &float4::w)});
  }
  if (part < 2) {
#pragma unroll
    for (float4& four : x) four = four * rsqrtf(warp_sum(sum_of_squares(four)) + 1e-6F);
  }
#pragma unroll
  for (int token = 0; token < 2; ++token) {
    const uint2 packed{pack_f16(x[token].x, x[token].y), pack_f16(x[token].z, x[token].w)};
    *reinterpret_cast<uint2*>(&rows[first + token][4 * lane]) = first + token < live ? packed : uint2{};
  }
}

}  // namespace lockstep::cuda
