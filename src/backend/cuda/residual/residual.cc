#include "backend/cuda/residual/residual.h"

#include "backend/cuda/gemm/fp32/fp32_gemm.h"

namespace lockstep::cuda {
namespace {

constexpr int kStaticSharedBytes = 16;

void check_rows(const Rows& rows, int count, int width) {
  if (rows.count != count || rows.width != width) {
    fail("an operation needs {} rows of {} values, not {} of {}", count, width, rows.count, rows.width);
  }
}

void check_hidden_size(int width) {
  if (width % kTileCols != 0) {
    fail("the CUDA back end needs a hidden size that is a multiple of {}, not {}", kTileCols, width);
  }
}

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

}  // namespace

void ResidualOps::change_elements(Kernel<ElementArgs> kernel, const Rows& rows, float operand, const char* name) {
  const int64_t count = int64_t{rows.count} * device_rows(rows).stride();
  gpu_.launch(kernel, {static_cast<int>(ceil_div<int64_t>(count, kResidualColumns)), 1, kResidualThreads},
              ElementArgs{nullptr, device_rows(rows).floats(), count, operand},
              {name, 8.0 * static_cast<double>(count)});
}

void ResidualOps::scale(Rows& rows, float factor) { change_elements(scale_kernel(), rows, factor, "scale"); }
void ResidualOps::soft_cap(Rows& rows, float cap) { change_elements(soft_cap_kernel(), rows, cap, "soft cap"); }

void ResidualOps::merge_branches(Rows& branch, const Norm& norm, const Rows& other, const Norm& other_norm) {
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

ResidualTarget ResidualOps::prepare_target(const Rows& residual, const Norm& norm, Rows& normalized) {
  const NormalizeArgs args = gemms_.prepare_normalize(device_rows(residual), norm, device_rows(normalized));
  return {args.residual, args.width, {args.weight, args.epsilon}, args.normalized, args.scales};
}

void ResidualOps::add_branch(const Rows& branch, const Norm& branch_norm, Rows& residual, float factor,
                             const Norm& norm, Rows& normalized) {
  const int tokens = residual.count;
  const int width = residual.width;
  check_rows(branch, tokens, width);
  if (&branch == &residual) fail("a stream cannot be its own branch");
  AddBranchArgs args{.branch = device_rows(branch).floats(),
                     .branch_norm = norm_args(branch_norm, width),
                     .factor = factor,
                     .target = prepare_target(residual, norm, normalized)};
  const bool is_decode = tokens <= kGemvTokens;
  if (is_decode) args.target.square_sums = gemms_.defer_scales(device_rows(normalized), tokens, norm);
  gpu_.launch(add_branch_kernel(), {tokens, is_decode ? parts_of(width) : 1, kResidualThreads, width / kNormGroup * 4},
              args, {"add branch", 14.0 * tokens * width});
}

void ResidualOps::scatter_streams(const Rows& branch, const Rows* mixing, Rows& streams) {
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

void ResidualOps::project_floats(const Rows& in, const Vector& matrix, Rows& out) {
  const Fp32GemmArgs args = prepare_fp32_gemm(gpu_, runner_, device_rows(in), matrix, device_rows(out));
  if (gpu_.is_holding(this) && !held_gemm_ && args.in == held_scatter_.streams) {
    held_gemm_ = args;
  } else {
    launch_fp32_gemm(gpu_, args);
  }
}

void ResidualOps::launch_held() {
  const ScatterArgs& args = held_scatter_;
  gpu_.launch(scatter_streams_kernel(), {args.tokens, parts_of(args.width), kResidualThreads}, args,
              {"scatter streams", 4.0 * args.tokens * args.width * (2 * kStreams + 1)});
  if (held_gemm_) launch_fp32_gemm(gpu_, *held_gemm_);
}

void ResidualOps::gather_streams(const Rows& streams, const MixingWeights* weights, Rows& mixing, Rows& residual,
                                 const Norm& norm, Rows& normalized) {
  const int tokens = streams.count;
  const int width = residual.width;
  check_hidden_size(width);
  check_rows(streams, tokens, kStreams * width);
  if (gather_shared_bytes(width) + kStaticSharedBytes > gpu_.features().shared_bytes) {
    fail("this GPU has too little shared memory for {} streams of {} values", kStreams, width);
  }
  GatherStreamsArgs args{.streams = device_rows(streams).floats(),
                         .mixing = weights != nullptr ? mixing_args(*weights, mixing, tokens) : MixingArgs{}};
  runner_.will_write(residual, tokens, width);
  args.target = prepare_target(residual, norm, normalized);
  if (gpu_.is_holding(this) && held_gemm_ && held_gemm_->in == args.streams && held_gemm_->out == args.mixing.rows) {
    args.target.square_sums = gemms_.defer_scales(device_rows(normalized), tokens, norm);
    return launch_junction(args);
  }
  gpu_.launch(gather_streams_kernel(), {tokens, 1, kGatherThreads, gather_shared_bytes(width)}, args,
              {"gather streams", 1.0 * tokens * width * (4 * kStreams + 6)});
}

void ResidualOps::launch_junction(const GatherStreamsArgs& gather) {
  gpu_.drop_held();
  const int tokens = held_scatter_.tokens;
  const int inputs = held_gemm_->inputs;
  JunctionArgs args{
      .scatter = held_scatter_, .weights = held_gemm_->weights, .mixing = gather.mixing, .target = gather.target};
  args.new_streams = gpu_.partials();
  args.square_runs = args.new_streams + tokens * inputs;
  args.part_sums = args.square_runs + tokens * inputs / kSquareRun;
  gpu_.launch(scatter_project_kernel(),
              {inputs / kFloatPartColumns, ceil_div(tokens, kJunctionBlockTokens), kResidualThreads}, args,
              {"streams scatter+project", 4.0 * inputs * kMixingWidth, 2.0 * inputs * kMixingWidth * tokens});
  gpu_.launch(reduce_gather_kernel(), {tokens, 1 + parts_of(gather.target.width), kResidualThreads}, args,
              {"streams fold+gather"});
}

}  // namespace lockstep::cuda
