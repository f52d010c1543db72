// Writes gated residual streams and their norms, a block for each stream of each token. stream.cuh has the sums.
#include "backend/cuda/streams/stream.cuh"

namespace lockstep::cuda {
namespace {

__global__ void __launch_bounds__(kMostStreamThreads) start_streams(const __grid_constant__ StartStreamsArgs args) {
  const int width = args.target.width;
  const int64_t row = int64_t{blockIdx.x} * width;
  const StreamPieces weights = stream_weights(args.target.norm, width);
  wait_then_allow_next(args.stamp);
  const StreamPieces part = StreamPieces::load(args.parts[blockIdx.y] + row, width);
  const auto sum = [&](int i) { return part[i] + load_four(args.common + row + StreamPieces::column(i)); };
  store_stream(args.target, args.common != nullptr ? StreamPieces::of(width, sum) : part, weights);
}

__global__ void __launch_bounds__(kMostStreamThreads) add_to_streams(const __grid_constant__ AddToStreamsArgs args) {
  const int width = args.target.width;
  const StreamPieces weights = stream_weights(args.target.norm, width);
  wait_then_allow_next(args.stamp);
  const Bf16 logit = args.logits[int64_t{blockIdx.x} * args.logit_stride + blockIdx.y];
  const StreamPieces branch = StreamPieces::load(args.branch + int64_t{blockIdx.x} * width, width);
  const StreamPieces old = StreamPieces::load(args.target.streams + stream_start(width), width);
  const float share = 2 * sigmoid(widen(logit) * (1.0F / kStreams));
  store_stream(args.target, StreamPieces::of(width, [&](int i) { return old[i] + branch[i] * share; }), weights);
}

__global__ void __launch_bounds__(kMostStreamThreads) draft_stream(const __grid_constant__ DraftStreamArgs args) {
  const int width = args.width;
  const bool is_left = blockIdx.y == 0;
  const NormArgs norm = is_left ? args.embedding_norm : args.source_norm;
  const float* from = is_left ? args.embedded + int64_t{blockIdx.x} * width
                              : args.source + int64_t{args.source_rows[blockIdx.x]} * kStreams * width;
  const StreamPieces weights = StreamPieces::load(norm.weight, width);
  wait_then_allow_next(args.stamp);
  StreamPieces::load(from, width)
      .normed(weights, width, norm.epsilon)
      .store((is_left ? args.left : args.right) + int64_t{blockIdx.x} * args.out_stride, width);
}

}  // namespace

Kernel<StartStreamsArgs> start_streams_kernel() { return start_streams; }
Kernel<AddToStreamsArgs> add_to_streams_kernel() { return add_to_streams; }
Kernel<DraftStreamArgs> draft_stream_kernel() { return draft_stream; }

}  // namespace lockstep::cuda
