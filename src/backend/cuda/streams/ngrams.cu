// Hashed n-grams. The first two kernels ask the host for rows of the table and fetch its answer. The others add those
// rows' values to the streams, a block for each stream of each token, with the sums of stream.cuh.
#include "backend/cuda/streams/stream.cuh"

namespace lockstep::cuda {
namespace {

__device__ Bf16* ring_inputs(const NgramState& state, const RowPlace& place, int position) {
  return reinterpret_cast<Bf16*>(state.layer + place.slot * state.slot_bytes) +
         position % state.ring_rows * kStreams * state.width;
}

__device__ TokenId& ring_token(const NgramState& state, const RowPlace& place, int position) {
  Bf16* end = ring_inputs(state, place, 0) + state.ring_rows * kStreams * state.width;
  return reinterpret_cast<TokenId*>(end)[position % state.ring_rows];
}

__global__ void ngram_tokens(const __grid_constant__ NgramTokensArgs args) {
  wait_for_previous_kernel(args.stamp);
  const NgramState& state = args.state;
  const auto token_of = [&](int row) {
    return args.tokens[row] >= 0 ? args.tokens[row] : args.drawn[-1 - args.tokens[row]];
  };
  if (threadIdx.x == 0) args.request[0] = args.rows;
  for (int i = threadIdx.x; i < args.rows * state.order; i += blockDim.x) {
    const int row = i / state.order;
    const int back = i % state.order;
    const RowPlace place = state.places[row];
    args.request[1 + i] = back <= place.rows_before ? token_of(row - back)
                          : back <= place.position  ? ring_token(state, place, place.position - back)
                                                    : args.boundary;
  }
  __syncthreads();
  for (int row = threadIdx.x; row < args.rows; row += blockDim.x) {
    const RowPlace place = state.places[row];
    if (place.rows_after < state.ring_rows) ring_token(state, place, place.position) = token_of(row);
  }
}

__global__ void ngram_fetch(const __grid_constant__ NgramFetchArgs args) {
  wait_then_allow_next(args.stamp);
  const auto* from = reinterpret_cast<const uint4*>(args.answer + int64_t{blockIdx.x} * args.stride);
  auto* to = reinterpret_cast<uint4*>(args.out + int64_t{blockIdx.x} * args.stride);
  // The host rewrites this memory, so no cached copy of it may serve.
  for (int i = threadIdx.x; i < args.stride / 8; i += blockDim.x) to[i] = __ldcv(from + i);
}

__global__ void __launch_bounds__(kMostStreamThreads) ngram_gate(const __grid_constant__ NgramArgs args) {
  wait_then_allow_next(args.stamp);
  const int width = args.target.width;
  const int64_t start = stream_start(width);
  const Bf16* projected = args.projected + int64_t{blockIdx.x} * (kStreams + 1) * width;
  const StreamPieces key = StreamPieces::load(projected + blockIdx.y * width, width)
                               .normed(stream_weights(args.key_norm, width), width, args.key_norm.epsilon);
  const StreamPieces query = StreamPieces::load(args.target.normed + start, width);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kStreamPieces; ++i) {
    const float4 products = key[i] * query[i];
    sum += (products.x + products.y) + (products.z + products.w);
  }
  const float score = block_sum(sum) * rsqrtf(static_cast<float>(width));
  const float size = fabsf(score) < kLeastNgramScore ? kLeastNgramScore : fabsf(score);
  const float gate = sigmoid(score == 0 ? 0 : copysignf(sqrtf(size), score));
  const StreamPieces gated = StreamPieces::of(
      width, [&](int i) { return load_four(projected + kStreams * width + StreamPieces::column(i)) * gate; });
  float* stream = args.target.streams + start;
  StreamPieces::of(width, [&](int i) {
    return load_four(stream + StreamPieces::column(i)) + gated[i];
  }).store(stream, width);
  gated.normed(stream_weights(args.conv_norm, width), width, args.conv_norm.epsilon).store(args.inputs + start, width);
}

__device__ float convolved(const float* taps, float oldest, float older, float old, float own) {
  const float4 tap = load_four(taps);
  return silu(fmaf(tap.w, own, fmaf(tap.z, old, fmaf(tap.y, older, tap.x * oldest))));
}

__global__ void __launch_bounds__(kMostStreamThreads) ngram_convolve(const __grid_constant__ NgramArgs args) {
  static_assert(kConvTaps == 4);
  const RowPlace place = args.state.places[blockIdx.x];
  const int width = args.target.width;
  const int64_t start = stream_start(width);
  wait_then_allow_next(args.stamp);
  const auto with_convolution = [&](int piece) {
    const int column = StreamPieces::column(piece);
    float4 x[kConvTaps] = {};
#pragma unroll
    for (int tap = 0; tap < kConvTaps; ++tap) {
      const int back = (kConvTaps - 1 - tap) * args.state.order;
      if (back > place.position) continue;
      const Bf16* from = back <= place.rows_before
                             ? args.inputs + start - back * kStreams * width
                             : ring_inputs(args.state, place, place.position - back) + blockIdx.y * width;
      x[tap] = load_four(from + column);
    }
    const float* taps = args.taps + (blockIdx.y * width + column) * kConvTaps;
    return load_four(args.target.streams + start + column) +
           float4{convolved(taps, x[0].x, x[1].x, x[2].x, x[3].x), convolved(taps + 4, x[0].y, x[1].y, x[2].y, x[3].y),
                  convolved(taps + 8, x[0].z, x[1].z, x[2].z, x[3].z),
                  convolved(taps + 12, x[0].w, x[1].w, x[2].w, x[3].w)};
  };
  store_stream(args.target, StreamPieces::of(width, with_convolution), stream_weights(args.target.norm, width));
}

// A launch of its own, because the last rows of a long run replace what its first rows read.
__global__ void __launch_bounds__(kMostStreamThreads) ngram_keep(const __grid_constant__ NgramArgs args) {
  const RowPlace place = args.state.places[blockIdx.x];
  const int width = args.target.width;
  wait_then_allow_next(args.stamp);
  if (place.rows_after >= args.state.ring_rows) return;
  StreamPieces::load(args.inputs + stream_start(width), width)
      .store(ring_inputs(args.state, place, place.position) + blockIdx.y * width, width);
}

}  // namespace

Kernel<NgramTokensArgs> ngram_tokens_kernel() { return ngram_tokens; }
Kernel<NgramFetchArgs> ngram_fetch_kernel() { return ngram_fetch; }
Kernel<NgramArgs> ngram_gate_kernel() { return ngram_gate; }
Kernel<NgramArgs> ngram_convolve_kernel() { return ngram_convolve; }
Kernel<NgramArgs> ngram_keep_kernel() { return ngram_keep; }

}  // namespace lockstep::cuda
