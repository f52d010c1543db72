// The operations on gated residual streams.
#include <algorithm>

#include "backend/common/ngrams.h"
#include "backend/common/validation.h"
#include "backend/cuda/gemm/block_diagonal/block_diagonal.h"
#include "backend/cuda/operations.h"
#include "backend/cuda/streams/arguments.h"

namespace lockstep::cuda {
namespace {

Grid stream_grid(int tokens, int streams, int width) {
  check_shape(NgramShape{.width = width});
  return {tokens, streams, stream_threads(width)};
}

StreamTarget prepare_target(StepRunner& runner, int tokens, int width, Rows& streams, const Norm& norm, Rows& normed) {
  const StreamTarget target{device_rows(streams).floats(), width, norm_args(norm, kStreams * width),
                            device_rows(normed).activations()};
  require_room(normed, RowsKind::kActivation, tokens, int64_t{kStreams} * width);
  runner.will_write(streams, tokens, kStreams * width);
  runner.will_write(normed, tokens, kStreams * width);
  return target;
}

NgramState ngram_state(StepRunner& runner, const DeviceCache& cache, int layer) {
  const NgramShape& shape = checked_layer(cache.shape().ngram_layers, layer);
  runner.require_slots(cache);
  return {.layer = cache.ngram_layer(layer),
          .slot_bytes = cache.slots().entry_bytes,
          .ring_rows = ngram_ring_rows(shape),
          .order = shape.order(),
          .width = shape.width,
          .places = runner.on_device<RowPlace>(runner.descriptor().row_places)};
}

}  // namespace

void CudaOperations::start_streams(const StreamParts& parts, const Rows* common, Rows& streams, const Norm& norm,
                                   Rows& normed) {
  const int tokens = parts[0]->count;
  const int width = parts[0]->width;
  const Grid grid = stream_grid(tokens, kStreams, width);
  const auto floats = [&](const Rows& rows) {
    check_rows(rows, tokens, width);
    return device_rows(rows).floats();
  };
  StartStreamsArgs args{.common = common != nullptr ? floats(*common) : nullptr};
  for (int stream = 0; stream < kStreams; ++stream) args.parts[stream] = floats(*parts[stream]);
  args.target = prepare_target(runner_, tokens, width, streams, norm, normed);
  gpu_.launch(start_streams_kernel(), grid, args, {"start streams", (4.0 + 6 * kStreams) * tokens * width});
}

void CudaOperations::add_to_streams(const Rows& branch, const Rows& low, Rows& streams, const Norm& norm,
                                    Rows& normed) {
  const int tokens = branch.count;
  const int width = branch.width;
  const Grid grid = stream_grid(tokens, kStreams, width);
  check_rows(streams, tokens, kStreams * width);
  check_rows(low, tokens, std::max(low.width, kStreams));
  const AddToStreamsArgs args{.branch = device_rows(branch).floats(),
                              .logits = device_rows(low).activations() + low.width - kStreams,
                              .logit_stride = device_rows(low).stride(),
                              .target = prepare_target(runner_, tokens, width, streams, norm, normed)};
  gpu_.launch(add_to_streams_kernel(), grid, args, {"add to streams", (4.0 + 10 * kStreams) * tokens * width});
}

void CudaOperations::blend_streams(const Rows& normed, const Rows& low, const GroupedMatrix& up, Rows* blended,
                                   Rows& input) {
  const auto& matrix = static_cast<const DeviceGroups&>(up);
  const int tokens = normed.count;
  const int width = input.width;
  const int rank = matrix.shape.inputs;
  check_hidden_size(width);
  validate_blend(normed, low, matrix.shape, blended, input);
  const BlendArgs args{.weights = matrix.weights.as<Bf16>(),
                       .rank = rank,
                       .low = device_rows(low).activations(),
                       .low_stride = device_rows(low).stride(),
                       .normed = device_rows(normed).activations(),
                       .width = width,
                       .tokens = tokens,
                       .blended = blended != nullptr ? device_rows(*blended).floats() : nullptr,
                       .input = device_rows(input).normalized(),
                       .input_scales = device_rows(input).ready_scales()};
  if (blended != nullptr) runner_.will_write(*blended, tokens, width);
  runner_.will_write(input, tokens, width, {.ready = args.input_scales});
  // In decode, small blocks spread the weights over more SMs. Larger ones share the work on their tokens.
  const int halves = tokens <= kBlendTokens ? 1 : 2;
  const int blocks = width / (halves * kBlendHalfColumns);
  const int token_blocks = std::clamp(2 * gpu_.features().sms / blocks, 1, ceil_div(tokens, kBlendTokens));
  const double weights = 1.0 * kStreams * width * rank;
  gpu_.launch(blend_kernel(rank), {blocks, token_blocks, halves * kBlendHalfThreads}, args,
              {"blend streams", 2 * weights + 2.0 * tokens * (kStreams + 1) * width, 2 * weights * tokens});
}

void CudaOperations::join_draft_stream(const Rows& embedded, const Norm& embedding_norm, const Rows& source,
                                       const Norm& source_norm, int stream, Rows& left, Rows& right) {
  const int width = embedded.width;
  const Section rows = runner_.descriptor().source_rows;
  const Grid grid = stream_grid(embedded.count, 2, width);
  validate_draft_stream(runner_.step(), embedded, source, stream, left, right);
  runner_.require([this, &source] {
    const int limit = runner_.descriptor().source_row_limit;
    if (limit > source.capacity) fail("a step names row {} of {}", limit - 1, source.capacity);
  });
  const int first = stream * width;
  const DraftStreamArgs args{.embedded = device_rows(embedded).floats(),
                             .source = device_rows(source).floats() + first,
                             .source_rows = runner_.on_device<int32_t>(rows),
                             .width = width,
                             .embedding_norm = norm_args(embedding_norm, width),
                             .source_norm = {norm_args(source_norm, source.width).weight + first, source_norm.epsilon},
                             .left = device_rows(left).activations(),
                             .right = device_rows(right).activations() + right.width - width,
                             .out_stride = left.width};
  for (Rows* out : {&left, &right}) runner_.will_write(*out, embedded.count, left.width);
  gpu_.launch(draft_stream_kernel(), grid, args, {"join stream"});
}

void CudaOperations::look_up_ngrams(const NgramWeights& weights, Cache& cache, Rows& out) {
  const NgramState state = ngram_state(runner_, device_cache(cache), weights.layer);
  const NgramShape& shape = device_cache(cache).shape().ngram_layers[weights.layer];
  const Section tokens = runner_.descriptor().tokens;
  validate_lookup(shape, weights.table, out.width);
  Bf16* rows = device_rows(out).activations();
  runner_.will_write(out, tokens.count, out.width);
  lookups_.reserve(shape, out);
  const NgramTokensArgs args{.state = state,
                             .tokens = runner_.on_device<TokenId>(tokens),
                             .drawn = runner_.drawn(),
                             .rows = tokens.count,
                             .boundary = shape.boundary,
                             .request = lookups_.request()};
  gpu_.launch(ngram_tokens_kernel(), {1, 1, 1024}, args, {"n-gram lookup on the host"});
  lookups_.enqueue(shape, *weights.table, out.width);
  gpu_.launch(ngram_fetch_kernel(), {tokens.count, 1, 512},
              NgramFetchArgs{nullptr, lookups_.answer(), rows, device_rows(out).stride()}, {"n-gram fetch"});
}

void CudaOperations::add_ngrams(const Rows& projected, const NgramWeights& weights, Cache& cache, Rows& streams,
                                const Norm& norm, Rows& normed) {
  const NgramState state = ngram_state(runner_, device_cache(cache), weights.layer);
  const int width = state.width;
  runner_.require_token_rows(projected, (kStreams + 1) * width);
  for (const Rows* rows : {&streams, &normed}) runner_.require_token_rows(*rows, kStreams * width);
  const NgramArgs args{.state = state,
                       .projected = device_rows(projected).activations(),
                       .key_norm = norm_args(weights.key_norm, kStreams * width),
                       .conv_norm = norm_args(weights.conv_norm, kStreams * width),
                       .taps = values_of(weights.conv, int64_t{kStreams} * width * kConvTaps),
                       .inputs = gpu_.workspace().as<Bf16>(),
                       .target = prepare_target(runner_, projected.count, width, streams, norm, normed)};
  const Grid grid = stream_grid(projected.count, kStreams, width);
  const double values = 1.0 * projected.count * kStreams * width;
  gpu_.launch(ngram_gate_kernel(), grid, args, {"n-gram gate", 14 * values});
  gpu_.launch(ngram_convolve_kernel(), grid, args, {"n-gram convolution", 12 * values});
  gpu_.launch(ngram_keep_kernel(), grid, args, {"n-gram ring"});
}

}  // namespace lockstep::cuda
