// Products for few tokens, at the speed of memory. Each warp runs one segment of one row tile through mma.sync.
#include "backend/cuda/kernels/product_pipeline.cuh"
#include "backend/cuda/kernels/slabs.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kConsumerBarrier = 1;

__device__ void trace(const ProductArgs& args, int slot, int thread = 0) {  // TUNING
  if (args.trace == nullptr || threadIdx.x != thread) return;
  uint64_t now;
  uint32_t sm;
  asm volatile("mov.u64 %0, %%globaltimer; mov.u32 %1, %%smid;" : "=l"(now), "=r"(sm));
  args.trace[blockIdx.x * 8 + slot] = now;
  if (slot == 0) args.trace[blockIdx.x * 8 + 7] = sm;
}

// A thread's four sums of a fragment: rows g and g + 8, tokens 2t and 2t + 1. What finishing them needs is loaded
// before the product, so that no memory latency is left at its end.
class FragmentEnd {
 public:
  __device__ FragmentEnd(const ProductArgs& args, int place, int row_tile, int lane)
      : args_(args), row_tile_(row_tile), row_(row_tile * kSlabRows + lane / 4), lane_(lane) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      terms_[half] = terms_at(args.row_terms, place)[row_ + 8 * half];
      if (args.finish == Finish::kAddToStream) norm_weight_[half] = args.norm_weight[row_ + 8 * half];
    }
  }

  __device__ void load_stream() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = lane_ % 4 * 2 + i % 2;
      stream_[i] = token < args_.tokens ? args_.stream[at(token, row_ + i / 2 * 8)] : 0.0F;
    }
  }

  __device__ void write(const float (&sums)[4], int first_token, int end_token, const float* token_scales) const {
#pragma unroll
    for (int next = 0; next < 2; ++next) {
      const int token = first_token + lane_ % 4 * 2 + next;
      const bool live = token < end_token;
      const float scale = live ? token_scales[lane_ % 4 * 2 + next] : 0.0F;
      const float values[2] = {finish_product(sums[next], terms_[0], scale),
                               finish_product(sums[2 + next], terms_[1], scale)};
      if (args_.finish == Finish::kAddToStream) {
        add_to_stream(values, next, token, live);
      } else if (live) {
        store(values, token);
      }
    }
  }

 private:
  __device__ int64_t at(int token, int column) const { return int64_t{token} * args_.out_stride + column; }

  __device__ void store(const float (&values)[2], int token) const {
    if (args_.finish == Finish::kGated) {
      const int column = row_tile_ * 8 + lane_ / 4;
      if (column < args_.outputs) {
        static_cast<Bf16*>(args_.out)[at(token, column)] = round_to_bf16(silu(values[0]) * values[1]);
      }
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = row_ + 8 * half;
      if (column >= args_.outputs) continue;
      if (args_.finish == Finish::kFloat) {
        static_cast<float*>(args_.out)[at(token, column)] = values[half];
      } else {
        static_cast<Bf16*>(args_.out)[at(token, column)] = round_to_bf16(values[half]);
      }
    }
  }

  // The same arithmetic as add_normalize; the next product adds up the groups' squares.
  __device__ void add_to_stream(const float (&values)[2], int next, int token, bool live) const {
    float squares[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = stream_[2 * half + next] + widen(round_to_bf16(values[half]));
      squares[half] = warp_sum<4, 16>(sum * sum);
      if (!live) continue;
      args_.stream[at(token, row_ + 8 * half)] = sum;
      static_cast<Bf16*>(args_.out)[at(token, row_ + 8 * half)] = round_to_bf16(sum * norm_weight_[half]);
    }
    static_assert(kNormGroup == kSlabRows);
    if (live && lane_ < 4) args_.square_sums[token * args_.shape.row_tiles + row_tile_] = squares[0] + squares[1];
  }

  const ProductArgs& args_;
  const int row_tile_;
  const int row_;
  const int lane_;
  RowTerms terms_[2];
  float norm_weight_[2] = {};
  float stream_[4] = {};
};

template <class Slab, int kFragments>
__device__ void multiply_segment(ProductPipeline& pipeline, int steps, int tile_tokens, int warp, int segment, int lane,
                                 float (&sums)[kFragments][4]) {
  constexpr int kSlabs = narrow_stage_slabs(Slab::kPacking);
  uint32_t input_offsets[kSlabs][kFragments];
#pragma unroll
  for (int s = 0; s < kSlabs; ++s) {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      // Lanes past the last token read it again; their sums are dropped.
      const int row = (segment * kSlabs + s) * tile_tokens + min(8 * f + lane % 8, tile_tokens - 1);
      input_offsets[s][f] = row * 128 + (lane / 8 ^ row % 8) * 16;
    }
  }
#pragma unroll 1
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    pipeline.wait_until_full();
    Slab slabs[kSlabs];
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) slabs[s].load(pipeline.weights() + (warp * kSlabs + s) * Slab::kBytes, lane);
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      uint32_t weights[2][4];
      slabs[i / 2].expand(i % 2 * 2, weights[0]);
      slabs[i / 2].expand(i % 2 * 2 + 1, weights[1]);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        uint32_t inputs[4];
        load_matrices(inputs, pipeline.inputs() + (input_offsets[i / 2][f] ^ i % 2 * 64));
        mma_bf16(sums[f], weights[0], inputs[0], inputs[1]);
        mma_bf16(sums[f], weights[1], inputs[2], inputs[3]);
      }
    }
    __syncwarp();
    if (lane == 0) pipeline.release(pipeline.stage());
  }
}

template <class Slab, int kTokens>
__global__ void __launch_bounds__(32 * (kNarrowWarps + 1), kTokens == kNarrowTokens ? 2 : 1)
    narrow_product(const __grid_constant__ ProductArgs args) {
  constexpr int kSlabs = narrow_stage_slabs(Slab::kPacking);
  constexpr int kFragments = kTokens / 8;
  extern __shared__ __align__(1024) uint8_t shared[];
  const ProductPlan& plan = args.plan;
  const int segments = args.shape.segments;
  const int warps = plan.block_row_tiles * segments;
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32;
  // TMA fills the end of an odd segment with zeros, which change no sum.
  const int steps = ceil_div(args.shape.slabs / segments, kSlabs);

  ProductPipeline pipeline(args, shared);
  pipeline.initialize(warps);
  trace(args, 0);
  if (warp == warps) {
    if (lane != 0) return;
    pipeline.produce(steps, kSlabs, Slab::kBytes);
    trace(args, 5, 32 * warps);
    return;
  }

  if (args.overlap != Overlap::kFollows) wait_for_previous_kernel(args.stamp);
  trace(args, 1);
  const int segment = warp % segments;
  float4* partials = reinterpret_cast<float4*>(pipeline.epilogue()) + warp * kFragments * 32 + lane;
  int scaled_tokens = -1;
  const int items = ProductItem::count(args);
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const ProductItem item(args, index);
    const int end_token = item.end_token;
    const int row_tile = item.first_row_tile + warp / segments;
    FragmentEnd end(args, item.place, min(row_tile, args.shape.row_tiles - 1), lane);
    if (args.finish == Finish::kAddToStream) end.load_stream();
    if (scaled_tokens != item.first_token) {
      scaled_tokens = item.first_token;
      for (int token = item.first_token + warp; token < end_token; token += warps) {
        const float scale = token_scale(args.token_scales, token, lane);
        if (lane == 0) pipeline.token_scales()[token - item.first_token] = scale;
      }
    }

    if (args.trace != nullptr && index == blockIdx.x) { pipeline.wait_until_full(); trace(args, 2); }  // TUNING
    float sums[kFragments][4] = {};
    multiply_segment<Slab>(pipeline, steps, plan.tile_tokens, warp, segment, lane, sums);

    trace(args, 3);
    if (segment > 0) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) partials[32 * f] = {sums[f][0], sums[f][1], sums[f][2], sums[f][3]};
    }
    sync_threads(kConsumerBarrier, 32 * warps);
    if (segment == 0 && row_tile < args.shape.row_tiles) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        float4 total = {sums[f][0], sums[f][1], sums[f][2], sums[f][3]};
        for (int s = 1; s < segments; ++s) total = total + partials[32 * (s * kFragments + f)];
        end.write({total.x, total.y, total.z, total.w}, item.first_token + 8 * f, end_token,
                  pipeline.token_scales() + 8 * f);
      }
    }
    if (index + gridDim.x < items) sync_threads(kConsumerBarrier, 32 * warps);
  }
  trace(args, 4);
  if (args.overlap == Overlap::kFollows) wait_for_previous_kernel(args.stamp);
}

}  // namespace

Kernel<ProductArgs> narrow_product_kernel(Packing packing, int tile_tokens) {
  return visit_slab(packing, [&]<class Slab>(Slab) -> Kernel<ProductArgs> {
    return tile_tokens <= kNarrowTokens ? narrow_product<Slab, kNarrowTokens> : narrow_product<Slab, kNarrowMaxTokens>;
  });
}

}  // namespace lockstep::cuda
