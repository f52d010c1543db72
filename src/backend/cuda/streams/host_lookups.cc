#include "backend/cuda/streams/host_lookups.h"

#include <algorithm>
#include <vector>

#include "backend/common/ngrams.h"
#include "backend/cuda/runtime/resources.h"
#include "backend/cuda/streams/arguments.h"
#include "base/parallel.h"
#include "formats/scalars.h"

namespace lockstep::cuda {

int64_t layer_bytes(const NgramShape& shape) {
  return ngram_ring_rows(shape) * (int64_t{2} * kStreams * shape.width + int64_t{sizeof(TokenId)});
}

void check_shape(const NgramShape& shape) {
  if (shape.width % kTileCols != 0 || stream_threads(shape.width) > kMostStreamThreads) {
    fail("the CUDA back end runs streams of up to {} values in multiples of {}, not {}",
         4 * kStreamPieces * kMostStreamThreads, kTileCols, shape.width);
  }
}

void HostLookups::reserve(const NgramShape& shape, const Rows& out) {
  const auto grow = [&](Buffer& buffer, int64_t bytes) {
    if (bytes <= buffer.bytes()) return;
    gpu_.release_held();
    gpu_.synchronize();
    buffer = Buffer::pinned(bytes);
    gpu_.invalidate_graphs();
  };
  grow(request_, (1 + int64_t{out.capacity} * shape.order()) * int64_t{sizeof(TokenId)});
  grow(answer_, int64_t{2} * out.capacity * DeviceRows::stride_for(out.width));
}

void HostLookups::enqueue(const NgramShape& shape, const HostTable& table, int width) {
  Lookup& lookup = lookups_.try_emplace({&shape, &table, width}, Lookup{this, &shape, &table, width}).first->second;
  gpu_.release_held();
  const auto run = [](void* data) { static_cast<const Lookup*>(data)->run(); };
  check(cudaLaunchHostFunc(gpu_.stream(), run, &lookup), "looking up n-grams");
  gpu_.serialize_next_launch();
}

void HostLookups::Lookup::run() const {
  // Starting a thread takes about as long as so many rows.
  constexpr int kThreadRows = 16;
  const int rows = owner->request()[0];
  const auto look_up = [&](int64_t row) {
    std::vector<float> values(width);
    look_up_ngram(*shape, *table, std::span(owner->request() + 1 + row * shape->order(), shape->order()), values);
    std::ranges::transform(values, owner->answer_.as<Bf16>() + row * DeviceRows::stride_for(width), float_to_bf16);
  };
  static const int kCores = available_cores();
  parallel_for(rows, look_up, std::min(ceil_div(rows, kThreadRows), kCores));
}

}  // namespace lockstep::cuda
