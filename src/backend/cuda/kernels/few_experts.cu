// An expert layer for few tokens, in two launches. Each warp multiplies one row tile of one chosen expert by one
// token, in the k16 steps of the grouped kernels.
#include "backend/cuda/kernels/routing.cuh"
#include "backend/cuda/kernels/slabs.cuh"

namespace lockstep::cuda {
namespace {

class ExpertRowTile {
 public:
  // Starts the whole tile on its way from memory.
  __device__ ExpertRowTile(const FewExpertsArgs& args, int choice, int expert, int row_tile)
      : shape_(choice == args.logits.shape.active ? args.shared.shape : args.routed.shape) {
    const bool is_shared = choice == args.logits.shape.active;
    const ExpertMatrix& matrix = is_shared ? args.shared : args.routed;
    const int place = is_shared                ? 0
                      : args.places != nullptr ? __ldcg(args.places + expert)
                                               : expert * args.places_per_expert;
    const int bytes = shape_.slabs * slab_bytes(shape_.packing);
    slabs_ = matrix.slabs + int64_t{place} * kPlaceBytes + int64_t{row_tile} * bytes;
    constexpr int kPiece = 2048;
    for (int at = kPiece * lane_; at < bytes; at += 32 * kPiece) prefetch_to_l2(slabs_ + at, min(kPiece, bytes - at));
    const RowTerms* terms = terms_at(matrix.row_terms, place) + row_tile * kSlabRows + lane_ / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 pair = __ldcg(reinterpret_cast<const float2*>(terms + 8 * half));
      terms_[half] = {pair.x, pair.y};
    }
  }

  // The values of rows g and g + 8, for a row that is arriving in shared memory.
  __device__ float2 multiply(uint32_t row, float token_scale) const {
    float sums[4] = {};
    visit_slab(shape_.packing, [&]<class Slab>(Slab) { add_slabs<Slab>(row, sums); });
    return {finish_product(sums[0], terms_[0], token_scale), finish_product(sums[2], terms_[1], token_scale)};
  }

 private:
  template <class Slab>
  __device__ void add_slabs(uint32_t row, float (&sums)[4]) const {
    constexpr int kAhead = Slab::kBytes > 1100 ? 2 : 4;
    const int last = shape_.slabs - 1;
    Slab ahead[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) ahead[i].load(slabs_ + min(i, last) * Slab::kBytes, lane_);
    wait_for_async_copies();
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first <= last; first += kAhead) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i > last) break;
#pragma unroll
        for (int step = 0; step < 4; step += 2) {
          // All eight columns of the operand are the one token.
          uint32_t inputs[4];
          load_matrices(inputs, row + 2 * ((first + i) * kSlabCols + 16 * step + lane_ / 8 * 8));
          uint32_t weights[2][4];
          ahead[i].expand(step, weights[0]);
          ahead[i].expand(step + 1, weights[1]);
          mma_bf16(sums, weights[0], inputs[0], inputs[1]);
          mma_bf16(sums, weights[1], inputs[2], inputs[3]);
        }
        ahead[i].load(slabs_ + min(first + i + kAhead, last) * Slab::kBytes, lane_);
      }
    }
  }

  const ProductShape shape_;
  const int lane_ = threadIdx.x % 32;
  const uint8_t* slabs_;
  RowTerms terms_[2];
};

// Called by a warp. Returns where in its part of shared memory the row will be.
__device__ uint32_t request_row(const Bf16* row, int width, int room) {
  extern __shared__ __align__(16) uint8_t shared[];
  const uint32_t to = shared_address(shared) + threadIdx.x / 32 * 2 * room;
  for (int column = threadIdx.x % 32 * 8; column < width; column += 256) async_copy(to + 2 * column, row + column);
  commit_async_copies();
  return to;
}

__global__ void __launch_bounds__(32 * kExpertUpWarps) experts_up(const __grid_constant__ FewExpertsArgs args) {
  const ExpertShape& shape = args.logits.shape;
  const int choices = shape.active + (shape.shared_width > 0 ? 1 : 0);
  const int token = blockIdx.y / choices;
  const int choice = blockIdx.y % choices;
  const int row_tile = blockIdx.x * kExpertUpWarps + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  wait_then_allow_next(args.stamp);
  if (row_tile >= (choice == shape.active ? args.shared : args.routed).shape.row_tiles) return;
  const uint32_t row = request_row(args.in + token * args.hidden, args.hidden, args.hidden);
  int expert = 0;
  if (choice < shape.active) {
    expert = __shfl_sync(kFullWarp, choose_experts(args.logits, token, choice + 1, lane).expert, choice);
  }
  const ExpertRowTile tile(args, choice, expert, row_tile);
  const float2 values = tile.multiply(row, token_scale(args.token_scales, token, lane));
  if (lane % 4 == 0) {
    args.inner[blockIdx.y * args.inner_stride + 8 * row_tile + lane / 4] = round_to_bf16(silu(values.x) * values.y);
  }
}

__global__ void __launch_bounds__(32 * (kMaxActiveExperts + 1))
    experts_down(const __grid_constant__ FewExpertsArgs args) {
  __shared__ float outputs[kMaxActiveExperts + 1][kSlabRows];
  const int token = blockIdx.y;
  const int choices = blockDim.x / 32;
  const int choice = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  // This kernel starts only when experts_up has seen the routing complete.
  const LaneChoice chosen = choose_experts(args.logits, token, args.logits.shape.active, lane);
  const ExpertRowTile tile(args, choice, __shfl_sync(kFullWarp, chosen.expert, choice), blockIdx.x);
  const int column = blockIdx.x * kSlabRows + lane % kSlabRows;
  const float norm_weight = args.norm_weight[column];
  wait_then_allow_next(args.stamp);

  const int width = choice == args.logits.shape.active ? args.logits.shape.shared_width : args.logits.shape.width;
  const uint32_t row = request_row(args.inner + (token * choices + choice) * args.inner_stride, width, args.inner_stride);
  const int at = token * args.hidden + column;
  const float residual = args.stream[at];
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
    mixed = fmaf(__shfl_sync(kFullWarp, chosen.weight, i), outputs[i][lane % kSlabRows], mixed);
  }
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
