// The end of MoE decode. A lane adds the chosen experts' outputs for one of the block's columns, with the arithmetic
// of the mix and normalize kernels. All that needs no output is prepared while the other warps still multiply.
#pragma once

#include "backend/cuda/moe/decode_block.cuh"

namespace lockstep::cuda {

class ColumnEnding : ExpertBlock {
 public:
  __device__ explicit ColumnEnding(const ExpertBlock& block) : ExpertBlock(block) {}

  // Requests the residual and the norm's weights of the first 32 columns, for the warp that will finish them.
  __device__ static void fetch_first(const ExpertBlock& block) {
    const MoeDecodeArgs& args = block.args;
    const int column = 4 * block.lane;
    if (args.norm_weight != nullptr && column < min(block.down_tiles() * kTileRows, 32)) {
      const int at = block.first_down_tile() * kTileRows + column;
      async_copy(shared_address(block.header().residuals + column), args.residual + (block.token * args.hidden + at));
      async_copy(shared_address(block.header().norm_weights + column), args.norm_weight + at);
    }
    commit_async_copies();
  }

  // Like finish, it is called by a whole warp, for 32 columns.
  __device__ void prepare(int first) {
    const int columns = down_tiles() * kTileRows;
    const int column = min(first + lane, columns - 1);
    const int at = first_down_tile() * kTileRows + column;
    const uint32_t index = token * args.hidden + at;
    is_live_ = first + lane < columns;
    outputs_ = shared_at<uint32_t>(plan.outputs_offset + 2 * column * plan.output_stride);
    residual_ = settled(args.residual + index);
#pragma unroll
    for (int choice = 0; choice < kUsualChoices; ++choice) weights_[choice] = header().weights[choice];
    if (is_branch()) return;
    normalized_ = settled(args.normalized + index);
    square_sum_ = settled(args.square_sums + index / kNormGroup);
    wait_for_async_copies();
    __syncwarp();
    before_ = first == 0 ? header().residuals[column] : *residual_;
    norm_weight_ = first == 0 ? header().norm_weights[column] : args.norm_weight[at];
  }

  __device__ void finish() const {
    static_assert(kNormGroup == kTileRows);
    // Loads that need no branch go out together. Those past the last choice read other parts of shared memory.
    float mixed = 0;
#pragma unroll
    for (int choice = 0; choice < kUsualChoices; ++choice) {
      const float next = fmaf(weights_[choice], output(choice), mixed);
      mixed = choice < plan.choices ? next : mixed;
    }
#pragma unroll 1
    for (int choice = kUsualChoices; choice < plan.choices; ++choice) {
      mixed = fmaf(header().weights[choice], output(choice), mixed);
    }
    const float sum = is_branch() ? mixed : before_ + mixed;
    if (is_live_) *residual_ = sum;
    if (is_branch()) return;
    if (is_live_) *normalized_ = round_to_bf16(sum * norm_weight_);
    const float squares = warp_sum<1, kNormGroup / 2>(sum * sum);
    if (is_live_ && lane % kNormGroup == 0) *square_sum_ = squares;
  }

 private:
  static constexpr int kUsualChoices = 9;

  __device__ bool is_branch() const { return args.norm_weight == nullptr; }
  __device__ float output(int choice) const {
    return choice % 2 == 0 ? low_bf16(outputs_[choice / 2]) : high_bf16(outputs_[choice / 2]);
  }

  bool is_live_ = false;
  const uint32_t* outputs_ = nullptr;
  float* residual_ = nullptr;
  Bf16* normalized_ = nullptr;
  float* square_sum_ = nullptr;
  float weights_[kUsualChoices] = {};
  float before_ = 0;
  float norm_weight_ = 0;
};

}  // namespace lockstep::cuda
