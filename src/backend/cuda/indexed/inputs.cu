// The prologue of indexed GQA, a warp for each head of each token: RMSNorm, RoPE and the cache write. The warp of the
// indexer's key also makes the key of a pool that its token completes, adding the tokens' keys first to last.
#include "backend/cuda/attention/inputs.cuh"
#include "backend/cuda/indexed/arguments.h"

namespace lockstep::cuda {
namespace {

constexpr int kMostSize = 256;

// One warp's work on one row.
class Inputs {
 public:
  __device__ Inputs(const IndexedArgs& args, float* exchange)
      : args_(args), attention_(args.attention), place_(args.places[blockIdx.x]), exchange_(exchange) {
    page_ =
        attention_.layer + attention_.pages[place_.first_page + place_.position / kPageTokens] * attention_.entry_bytes;
  }

  // Heads are numbered as they lie in a projected row.
  template <int kSize>
  __device__ void attention_head(int head) const {
    const AttentionShape& shape = attention_.shape;
    if (head < shape.heads) {
      return turn<kSize>(projected(head * kSize * (shape.gated ? 2 : 1)), attention_.query_norm,
                         queries() + head * kSize);
    }
    const int kv_head = head - shape.heads;
    const Bf16* key = projected(query_width() + kv_head * kSize);
    Bf16* kept = reinterpret_cast<Bf16*>(page_) + (kv_head * kPageTokens + place_.position % kPageTokens) * 2 * kSize;
    turn<kSize>(key, attention_.key_norm, kept);
    Head<kSize>(key + shape.kv_heads * kSize, lane_).store(kept + kSize, lane_);
  }

  template <int kSize>
  __device__ void index_head(int head) const {
    const AttentionShape& shape = attention_.shape;
    const Bf16* from = projected(query_width() + 2 * shape.kv_heads * shape.head_size + head * kSize);
    if (head == args_.indexer.heads) return keep_key<kSize>(from);
    turn<kSize>(from, args_.index_query_norm, queries() + shape.heads * shape.head_size + head * kSize);
  }

 private:
  __device__ int query_width() const {
    return attention_.shape.heads * attention_.shape.head_size * (attention_.shape.gated ? 2 : 1);
  }
  __device__ const Bf16* projected(int column) const {
    return attention_.projected_queries + int64_t{blockIdx.x} * attention_.query_stride + column;
  }
  __device__ Bf16* queries() const { return attention_.queries + int64_t{blockIdx.x} * args_.rotated_stride; }

  template <int kSize>
  __device__ void turn(const Bf16* from, NormArgs norm, Bf16* to) const {
    Rotation<kSize> rotation(attention_, lane_);
    rotation.turn_to(blockIdx.x, place_.position);
    wait_then_allow_next(args_.stamp);
    Head<kSize> head(from, lane_);
    head.normalize(norm, lane_);
    rotation.apply(head, exchange_);
    head.store(to, lane_);
  }

  template <int kSize>
  __device__ void keep_key(const Bf16* own) const {
    constexpr int kLast = kPoolTokens - 1;
    const int token = place_.position % kPageTokens;
    Bf16* kept = reinterpret_cast<Bf16*>(page_ + indexed_tokens_offset(args_.pools_offset, kSize)) + token * kSize;
    int32_t* kept_turns = reinterpret_cast<int32_t*>(page_ + indexed_positions_offset(args_.pools_offset, kSize)) +
                          token / kPoolTokens * 4;
    const int32_t* turns = attention_.rope_positions == nullptr ? nullptr : attention_.rope_positions + 3 * blockIdx.x;
    wait_then_allow_next(args_.stamp);
    Head<kSize> mean(own, lane_);
    mean.store(kept, lane_);
    if (token % kPoolTokens == 0 && lane_ < 3) kept_turns[lane_] = turns != nullptr ? turns[lane_] : place_.position;
    if (token % kPoolTokens != kLast) return;

    float2 sums[kSize / 64] = {};
#pragma unroll
    for (int back = kLast; back >= 0; --back) {
      const Head<kSize> key(back <= place_.rows_before ? own - back * attention_.query_stride : kept - back * kSize,
                            lane_);
#pragma unroll
      for (int i = 0; i < kSize / 64; ++i) sums[i] = {sums[i].x + key.pairs[i].x, sums[i].y + key.pairs[i].y};
    }
#pragma unroll
    for (int i = 0; i < kSize / 64; ++i) mean.pairs[i] = {sums[i].x / kPoolTokens, sums[i].y / kPoolTokens};
    mean.normalize(args_.index_key_norm, lane_);
    AttentionArgs first{.shape = attention_.shape, .frequencies = attention_.frequencies, .rope_positions = kept_turns};
    if (kLast <= place_.rows_before) first.rope_positions = turns != nullptr ? turns - 3 * kLast : nullptr;
    Rotation<kSize> rotation(first, lane_);
    rotation.turn_to(0, place_.position - kLast);
    rotation.apply(mean, exchange_);
    mean.store(reinterpret_cast<Bf16*>(page_ + args_.pools_offset) + token / kPoolTokens * kSize, lane_);
  }

  const IndexedArgs& args_;
  const AttentionArgs& attention_;
  const RowPlace place_;
  float* exchange_;
  uint8_t* page_;
  const int lane_ = threadIdx.x % 32;
};

__global__ void __launch_bounds__(32 * kIndexedInputWarps) indexed_inputs(const __grid_constant__ IndexedArgs args) {
  __shared__ __align__(16) float exchange[kIndexedInputWarps][kMostSize];
  const Inputs inputs(args, exchange[threadIdx.x / 32]);
  const AttentionShape& shape = args.attention.shape;
  const int head = blockIdx.y * kIndexedInputWarps + threadIdx.x / 32;
  const int index_head = head - shape.heads - shape.kv_heads;
  if (index_head < 0) {
    if (shape.head_size == 64) return inputs.attention_head<64>(head);
    return shape.head_size == 128 ? inputs.attention_head<128>(head) : inputs.attention_head<kMostSize>(head);
  }
  if (index_head > args.indexer.heads) return;
  if (args.indexer.head_size == 64) return inputs.index_head<64>(index_head);
  return args.indexer.head_size == 128 ? inputs.index_head<128>(index_head) : inputs.index_head<kMostSize>(index_head);
}

}  // namespace

KernelShape<IndexedArgs> indexed_inputs_kernel() { return {indexed_inputs, 32 * kIndexedInputWarps}; }

}  // namespace lockstep::cuda
