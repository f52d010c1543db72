#include "backend/common/validation.h"
#include "backend/cuda/operations.h"

namespace lockstep::cuda {
namespace {

int parts_of(int width) { return ceil_div(width, kResidualColumns); }

MixingArgs mixing_args(const MixingWeights& weights, const Rows& mixing, int tokens) {
  check_rows(mixing, tokens, kMixingWidth);
  return {.base = values_of(weights.base, kMixingWidth),
          .read_scale = weights.scales[0],
          .write_scale = weights.scales[1],
          .matrix_scale = weights.scales[2],
          .norm_epsilon = weights.norm_epsilon,
          .epsilon = weights.epsilon,
          .rounds = weights.rounds,
          .rows = device_rows(mixing).floats()};
}

void change_elements(Gpu& gpu, Kernel<ElementArgs> kernel, const Rows& rows, float operand, const char* name) {
  const int64_t count = int64_t{rows.count} * device_rows(rows).stride();
  gpu.launch(kernel, {static_cast<int>(ceil_div<int64_t>(count, kResidualColumns)), 1, kResidualThreads},
             ElementArgs{nullptr, device_rows(rows).floats(), count, operand},
             {name, 8.0 * static_cast<double>(count)});
}

ResidualTarget target_of(const NormalizeArgs& args) {
  return {args.residual, args.width, {args.weight, args.epsilon}, args.normalized, args.scales};
}

}  // namespace

void check_hyper_connections(int hidden, const GpuFeatures& features) {
  constexpr int kStaticSharedBytes = 16;
  check_hidden_size(hidden);
  if (gather_shared_bytes(hidden) + kStaticSharedBytes > features.shared_bytes) {
    fail("this GPU has too little shared memory for {} streams of {} values", kStreams, hidden);
  }
}

void CudaOperations::scale(Rows& residual, float factor) {
  change_elements(gpu_, scale_kernel(), residual, factor, "scale");
}
void CudaOperations::soft_cap(Rows& logits, float cap) {
  change_elements(gpu_, soft_cap_kernel(), logits, cap, "soft cap");
}

void CudaOperations::merge_branches(Rows& branch, const Norm& norm, const Rows& other, const Norm& other_norm) {
  const int width = branch.width;
  check_hidden_size(width);
  check_rows(other, branch.count, width);
  const MergeArgs args{.branch = device_rows(branch).floats(),
                       .norm = norm_args(norm, width),
                       .other = device_rows(other).floats(),
                       .other_norm = norm_args(other_norm, width),
                       .width = width};
  gpu_.launch(merge_branches_kernel(), {branch.count, 1, kResidualThreads}, args,
              {"merge branches", 12.0 * branch.count * width});
}

void CudaOperations::add_branch(const Rows& branch, const Norm& branch_norm, Rows& residual, float factor,
                                const Norm& norm, Rows& normalized) {
  const int tokens = residual.count;
  const int width = residual.width;
  check_rows(branch, tokens, width);
  require_distinct(branch, residual);
  AddBranchArgs args{.branch = device_rows(branch).floats(),
                     .branch_norm = norm_args(branch_norm, width),
                     .factor = factor,
                     .target = target_of(prepare_normalize(residual, norm, normalized))};
  const bool is_decode = tokens <= kGemvTokens;
  if (is_decode) args.target.square_sums = defer_scales(normalized, norm);
  gpu_.launch(add_branch_kernel(), {tokens, is_decode ? parts_of(width) : 1, kResidualThreads, width / kNormGroup * 4},
              args, {"add branch", 14.0 * tokens * width});
}

void CudaOperations::scatter_streams(const Rows& branch, const Rows* mixing, Rows& streams) {
  const int tokens = branch.count;
  check_hidden_size(branch.width);
  if (mixing != nullptr) {
    check_rows(*mixing, tokens, kMixingWidth);
    check_rows(streams, tokens, kStreams * branch.width);
  }
  const ScatterArgs args{.branch = device_rows(branch).floats(),
                         .mixing = mixing != nullptr ? device_rows(*mixing).floats() : nullptr,
                         .streams = device_rows(streams).floats(),
                         .width = branch.width,
                         .tokens = tokens};
  runner_.will_write(streams, tokens, kStreams * branch.width);
  gpu_.hold(this, [this] { launch_held(); });
  held_scatter_ = args;
  held_gemm_.reset();
  if (tokens > kGemvTokens || streams.width > kFloatGemvParts * kFloatPartColumns) gpu_.release_held();
}

bool CudaOperations::hold_for_gather(const Fp32GemmArgs& gemm) {
  if (!gpu_.is_holding(this) || held_gemm_ || gemm.in != held_scatter_.streams) return false;
  held_gemm_ = gemm;
  return true;
}

void CudaOperations::launch_held() {
  const ScatterArgs& args = held_scatter_;
  gpu_.launch(scatter_streams_kernel(), {args.tokens, parts_of(args.width), kResidualThreads}, args,
              {"scatter streams", 4.0 * args.tokens * args.width * (2 * kStreams + 1)});
  if (held_gemm_) launch_fp32_gemm(gpu_, *held_gemm_);
}

void CudaOperations::gather_streams(const Rows& streams, const MixingWeights* weights, Rows& mixing, Rows& residual,
                                    const Norm& norm, Rows& normalized) {
  const int tokens = streams.count;
  const int width = residual.width;
  check_hyper_connections(width, gpu_.features());
  check_rows(streams, tokens, kStreams * width);
  GatherStreamsArgs args{.streams = device_rows(streams).floats(),
                         .mixing = weights != nullptr ? mixing_args(*weights, mixing, tokens) : MixingArgs{}};
  require_kind(residual, RowsKind::kFloat);
  require_kind(normalized, RowsKind::kNormalized);
  runner_.will_write(residual, tokens, width);
  args.target = target_of(prepare_normalize(residual, norm, normalized));
  if (gpu_.is_holding(this) && held_gemm_ && held_gemm_->in == args.streams && held_gemm_->out == args.mixing.rows) {
    args.target.square_sums = defer_scales(normalized, norm);
    return launch_fused_gather(args);
  }
  gpu_.launch(gather_streams_kernel(), {tokens, 1, kGatherThreads, gather_shared_bytes(width)}, args,
              {"gather streams", 1.0 * tokens * width * (4 * kStreams + 6)});
}

void CudaOperations::launch_fused_gather(const GatherStreamsArgs& gather) {
  gpu_.drop_held();
  const int tokens = held_scatter_.tokens;
  const int inputs = held_gemm_->inputs;
  FusedGatherArgs args{
      .scatter = held_scatter_, .weights = held_gemm_->weights, .mixing = gather.mixing, .target = gather.target};
  args.new_streams = gpu_.partials();
  args.square_runs = args.new_streams + tokens * inputs;
  args.part_sums = args.square_runs + tokens * inputs / kSquareRun;
  gpu_.launch(scatter_project_kernel(),
              {inputs / kFloatPartColumns, ceil_div(tokens, kFusedBlockTokens), kResidualThreads}, args,
              {"streams scatter+project", 4.0 * inputs * kMixingWidth, 2.0 * inputs * kMixingWidth * tokens});
  gpu_.launch(reduce_gather_kernel(), {tokens, 1 + parts_of(gather.target.width), kResidualThreads}, args,
              {"streams reduce+gather"});
}

}  // namespace lockstep::cuda
