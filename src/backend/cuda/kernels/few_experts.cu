// An expert layer for few tokens, in two launches. Each warp multiplies one row tile of one chosen expert by one
// token, in the k16 steps of the grouped kernels.
#include "backend/cuda/kernels/routing.cuh"
#include "backend/cuda/kernels/slabs.cuh"

namespace lockstep::cuda {
namespace {

__device__ uint8_t* dynamic_shared() {
  extern __shared__ __align__(128) uint8_t shared[];
  return shared;
}

__device__ uint32_t input_rows(const FewExpertsPlan& plan) {
  return shared_address(dynamic_shared()) + plan.warps * plan.pieces * plan.piece_bytes;
}

class ExpertRowTile {
 public:
  __device__ ExpertRowTile(const FewExpertsArgs& args, bool is_shared)
      : args_(args),
        is_shared_(is_shared),
        shape_((is_shared ? args.shared : args.routed).shape),
        slab_bytes_(slab_bytes(shape_.packing)),
        piece_slabs_(args.plan.piece_bytes / slab_bytes_),
        ring_(dynamic_shared() + threadIdx.x / 32 * args.plan.pieces * args.plan.piece_bytes) {
    __shared__ uint64_t barriers[kMaxActiveExperts + 1][kMaxExpertPieces];
    barriers_ = shared_address(barriers[threadIdx.x / 32]);
    if (lane_ < kMaxExpertPieces) barrier_init(barriers_ + 8 * lane_, 1);
    fence_async_proxy();
    __syncwarp();
  }

  // Memory serves requests in order, so every warp asks for its first piece before any asks for more.
  __device__ void request_first(int expert, int row_tile) {
    const ExpertMatrix& matrix = is_shared_ ? args_.shared : args_.routed;
    const int place = is_shared_                ? 0
                      : args_.places != nullptr ? __ldcg(args_.places + expert)
                                                : expert * args_.places_per_expert;
    slabs_ = matrix.slabs + int64_t{place} * kPlaceBytes + int64_t{row_tile} * shape_.slabs * slab_bytes_;
    if (lane_ == 0) request_piece(0, 0);
    const RowTerms* terms = terms_at(matrix.row_terms, place) + row_tile * kSlabRows + lane_ / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 pair = __ldcg(reinterpret_cast<const float2*>(terms + 8 * half));
      terms_[half] = {pair.x, pair.y};
    }
  }

  __device__ void request_rest() const {
    if (lane_ > 0 && lane_ < args_.plan.pieces) request_piece(lane_, lane_ * piece_slabs_);
    const int requested = args_.plan.pieces * piece_slabs_;
    if (lane_ == 0 && requested < shape_.slabs) {
      prefetch_to_l2(slabs_ + requested * slab_bytes_, min(shape_.slabs - requested, requested) * slab_bytes_);
    }
  }

  // The values of rows g and g + 8, for a row in shared memory.
  __device__ float2 multiply(uint32_t row, float token_scale) const {
    float sums[4] = {};
    // All eight columns of the operand are the one token.
    visit_slab(shape_.packing, [&]<class Slab>(Slab) { add_slabs<Slab>(row + lane_ / 8 * 16, sums); });
    return {finish_product(sums[0], terms_[0], token_scale), finish_product(sums[2], terms_[1], token_scale)};
  }

 private:
  template <class Slab>
  __device__ void add_slabs(uint32_t inputs, float (&sums)[4]) const {
    const FewExpertsPlan& plan = args_.plan;
    uint32_t parity = 0;
#pragma unroll 1
    for (int first = 0, piece = 0; first < shape_.slabs; first += piece_slabs_) {
      barrier_wait(barriers_ + 8 * piece, parity);
      const uint8_t* from = ring_ + piece * plan.piece_bytes;
      const int slabs = min(piece_slabs_, shape_.slabs - first);
      // With a single warp to a scheduler, only long straight runs hide latencies.
#pragma unroll(Slab::kBytes < 1024 ? 4 : 2)
      for (int i = 0; i < slabs; ++i, from += Slab::kBytes, inputs += 2 * kSlabCols) {
        Slab slab;
        slab.load(from, lane_);
        slab.multiply(inputs, sums);
      }
      if (const int next = first + plan.pieces * piece_slabs_; next < shape_.slabs) {
        __syncwarp();
        if (lane_ == 0) request_piece(piece, next);
      }
      if (++piece == plan.pieces) {
        piece = 0;
        parity ^= 1;
      }
    }
  }

  __device__ void request_piece(int piece, int first_slab) const {
    const int bytes = min(piece_slabs_, shape_.slabs - first_slab) * slab_bytes_;
    if (bytes <= 0) return;
    barrier_expect(barriers_ + 8 * piece, bytes);
    bulk_load(shared_address(ring_) + piece * args_.plan.piece_bytes, slabs_ + first_slab * slab_bytes_, bytes,
              barriers_ + 8 * piece);
  }

  const FewExpertsArgs& args_;
  const bool is_shared_;
  const ProductShape shape_;
  const int slab_bytes_;
  const int piece_slabs_;
  const uint8_t* const ring_;
  const int lane_ = threadIdx.x % 32;
  uint32_t barriers_;
  const uint8_t* slabs_;
  RowTerms terms_[2];
};

__device__ void request_row(uint32_t to, const Bf16* row, int width, int thread, int threads) {
  for (int column = 8 * thread; column < width; column += 8 * threads) async_copy(to + 2 * column, row + column);
  commit_async_copies();
}

__global__ void __maxnreg__(72) experts_up(const __grid_constant__ FewExpertsArgs args) {
  const ExpertShape& shape = args.logits.shape;
  const int choices = shape.active + (shape.shared_width > 0 ? 1 : 0);
  const int token = blockIdx.y / choices;
  const int choice = blockIdx.y % choices;
  const bool is_shared = choice == shape.active;
  const int row_tile = blockIdx.x * args.plan.warps + threadIdx.x / 32;
  const bool live = row_tile < (is_shared ? args.shared : args.routed).shape.row_tiles;
  const int lane = threadIdx.x % 32;
  ExpertRowTile tile(args, is_shared);
  if (live && is_shared) tile.request_first(0, row_tile);
  if (live && is_shared) tile.request_rest();
  wait_for_previous_kernel(args.stamp);
  request_row(input_rows(args.plan), args.in + token * args.hidden, args.hidden, threadIdx.x, blockDim.x);
  if (live && !is_shared) {
    tile.request_first(__shfl_sync(kFullWarp, choose_experts(args.logits, token, choice + 1, lane), choice), row_tile);
  }
  const float scale = token_scale(args.token_scales, token, lane);
  if (live && !is_shared) tile.request_rest();
  wait_for_async_copies();
  __syncthreads();
  allow_next_kernel();
  if (!live) return;
  const float2 values = tile.multiply(input_rows(args.plan), scale);
  if (lane % 4 == 0) {
    args.inner[blockIdx.y * args.inner_stride + 8 * row_tile + lane / 4] =
        round_to_bf16(apply_gate(values.x, values.y, args.gate));
  }
}

__global__ void __maxnreg__(72) experts_down(const __grid_constant__ FewExpertsArgs args) {
  __shared__ float outputs[kMaxActiveExperts + 1][kSlabRows];
  const int token = blockIdx.y;
  const int choices = blockDim.x / 32;
  const int choice = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  // This kernel starts only when experts_up has seen the routing complete.
  const int expert = choose_experts(args.logits, token, args.logits.shape.active, lane);
  ExpertRowTile tile(args, choice == args.logits.shape.active);
  tile.request_first(__shfl_sync(kFullWarp, expert, choice), blockIdx.x);
  tile.request_rest();
  allow_next_kernel();
  const float weight = weigh_experts(args.logits, token, expert, lane);
  const int column = blockIdx.x * kSlabRows + lane % kSlabRows;
  const bool is_branch = args.norm_weight == nullptr;
  const float norm_weight = is_branch ? 0.0F : args.norm_weight[column];
  wait_for_previous_kernel(args.stamp);

  const int width = choice == args.logits.shape.active ? args.logits.shape.shared_width : args.logits.shape.width;
  const uint32_t row = input_rows(args.plan) + 2 * choice * args.inner_stride;
  request_row(row, args.inner + (token * choices + choice) * args.inner_stride, width, lane, 32);
  const int at = token * args.hidden + column;
  const float residual = args.stream[at];
  wait_for_async_copies();
  __syncwarp();
  const float2 values = tile.multiply(row, 1.0F);
  if (lane % 4 == 0) {
    outputs[choice][lane / 4] = widen(round_to_bf16(values.x));
    outputs[choice][lane / 4 + 8] = widen(round_to_bf16(values.y));
  }
  __syncthreads();
  if (choice > 0) return;

  // The same arithmetic as normalize.
  float mixed = 0;
  for (int i = 0; i < choices; ++i) {
    mixed = fmaf(__shfl_sync(kFullWarp, weight, i), outputs[i][lane % kSlabRows], mixed);
  }
  if (is_branch && lane < kSlabRows) args.stream[at] = mixed;
  if (is_branch) return;
  const float sum = residual + mixed;
  const float squares = warp_sum<1, kNormGroup / 2>(sum * sum);
  if (lane >= kSlabRows) return;
  args.stream[at] = sum;
  args.normalized[at] = round_to_bf16(sum * norm_weight);
  if (lane == 0) args.square_sums[token * gridDim.x + blockIdx.x] = squares;
}

}  // namespace

Kernel<FewExpertsArgs> experts_up_kernel() { return experts_up; }
Kernel<FewExpertsArgs> experts_down_kernel() { return experts_down; }

}  // namespace lockstep::cuda
