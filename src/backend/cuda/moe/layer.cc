#include "backend/cuda/moe/layer.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace lockstep::cuda {
namespace {

double weights_of(const Panel& panel) {
  return static_cast<double>(panel.shape.row_tiles) * panel.shape.slabs * kSlabRows * kSlabCols;
}

}  // namespace

ExpertLayer::ExpertLayer(Gpu& gpu, Products& products, const DeviceExperts& experts, const DeviceRows& in,
                         const DeviceRows& routed_by, ExpertTraffic* traffic)
    : gpu_(gpu),
      products_(products),
      experts_(experts),
      in_(in),
      routed_by_(routed_by),
      traffic_(traffic),
      shape_(experts.shape),
      scratch_(plan_expert_scratch(shape_, in.width, in.count)),
      tile_tokens_(choose_expert_tile(shape_, in.count, gpu.machine())) {}

void ExpertLayer::add_normalize(NormalizeArgs ending, float* square_sums) {
  if (is_few()) return run_few(ending, square_sums);
  ending.experts = run_grouped();
  products_.launch_normalize(ending, in_.count);
}

void ExpertLayer::mix(float* branch) {
  if (is_few()) return run_few({.stream = branch}, nullptr);
  const MixArgs args{.experts = run_grouped(), .branch = branch, .width = in_.width};
  gpu_.launch(mix_kernel(), {in_.count}, args, {"mix experts", 2.0 * in_.count * in_.width * (shape_.active + 3)});
}

// Under even routing.
double ExpertLayer::reached_experts() const {
  return shape_.experts * (1 - std::pow(1 - static_cast<double>(shape_.active) / shape_.experts, in_.count));
}

Label ExpertLayer::grouped_label(const char* name, const PackedPanel& panel) const {
  return {fmt::format("experts {} {} grouped{}", name, packing_name(panel.shape.packing), tile_tokens_),
          reached_experts() * static_cast<double>(panel.weight_bytes()),
          2 * weights_of(panel) * in_.count * shape_.active};
}

Label ExpertLayer::few_label() const {
  Label label{fmt::format("experts {} few", packing_name(experts_.routed.gate_up.shape.packing))};
  const auto count = [&](const Panel& panel, double reached, int uses) {
    label.bytes += reached * static_cast<double>(panel.weight_bytes());
    label.flops += 2 * weights_of(panel) * in_.count * uses;
  };
  for (const Panel& panel : experts_.router.panels) count(panel, 1, 1);
  for (const Panel& panel : {experts_.routed.gate_up, experts_.routed.down})
    count(panel, reached_experts(), shape_.active);
  if (!experts_.shared) return label;
  for (const Panel& panel : {experts_.shared->gate_up, experts_.shared->down}) count(panel, 1, 1);
  return label;
}

void ExpertLayer::route() {
  products_.multiply_panels(ProductSource(routed_by_), experts_.router,
                            {Finish::kFloat, at<uint8_t>(scratch_.logits), scratch_.logit_stride});
  RouteArgs args = experts_.route_args();
  args.logits = at<float>(scratch_.logits);
  args.logit_stride = scratch_.logit_stride;
  args.tokens = in_.count;
  args.tile_tokens = tile_tokens_;
  args.choices = at<ExpertChoice>(scratch_.choices);
  args.directory = at<ExpertDirectory>(scratch_.directory);
  args.tiles = at<ExpertTile>(scratch_.tiles);
  args.counters = gpu_.counters();
  args.traffic = traffic_;
  gpu_.launch(route_kernel(), {ceil_div(32 * in_.count, kMaxExperts), 1, kMaxExperts}, args, {"route"});
  if (experts_.is_cached()) fetch_misses();
}

void ExpertLayer::fetch_misses() {
  FetchArgs args = experts_.fetch_args();
  args.misses = &at<ExpertDirectory>(scratch_.directory)->misses;
  const auto fetch = [&] { gpu_.launch(fetch_experts_kernel(), {gpu_.machine().sms}, args, {"fetch experts"}); };
  if (!experts_.file) return fetch();
  const int most_misses = std::min(shape_.experts, in_.count * shape_.active);
  args.is_staged = true;
  for (int round = 0; args.first_miss < most_misses; ++round, args.first_miss = args.end_miss) {
    args.host = experts_.file->stage_round(round);
    args.end_miss = args.first_miss + experts_.file->round_experts();
    fetch();
  }
}

void ExpertLayer::run_few(const NormalizeArgs& ending, float* square_sums) {
  FewExpertsArgs args = experts_.few_args(in_.count, gpu_);
  if (experts_.is_cached()) {
    // The kernel comes to the same choices by itself, and finds those experts on the GPU.
    route();
    args.places = at<ExpertDirectory>(scratch_.directory)->place;
  }
  args.in = in_.activations();
  args.token_scales = in_.token_scales;
  args.routed_by = routed_by_.activations();
  args.routed_by_scales = routed_by_.token_scales;
  args.stream = ending.stream;
  args.norm_weight = ending.weight;
  args.normalized = ending.normalized;
  args.square_sums = square_sums;
  const ExpertSchedule& plan = args.plan;
  for (; args.first_token < in_.count; args.first_token += plan.tokens) {
    const int tokens = std::min(plan.tokens, in_.count - args.first_token);
    gpu_.launch(few_experts_kernel(), {plan.blocks, tokens, 32 * plan.warps, plan.shared_bytes}, args, few_label());
  }
}

ExpertOutputs ExpertLayer::run_grouped() {
  route();
  const auto* directory = at<ExpertDirectory>(scratch_.directory);
  auto* choices = at<ExpertChoice>(scratch_.choices);
  auto* sorted = at<Bf16>(scratch_.sorted);
  auto* scales = at<float>(scratch_.sorted_scales);
  auto* inner = at<Bf16>(scratch_.inner);
  const int hidden = in_.width;
  const int rows = scratch_.sorted_rows;
  gpu_.launch(gather_kernel(), {in_.count},
              GatherArgs{nullptr, directory, choices, shape_.active, hidden, in_.activations(), in_.token_scales.ready,
                         sorted, scales},
              {"gather", 2.0 * in_.count * hidden * (shape_.active + 1)});
  const ProductGroups groups{at<ExpertTile>(scratch_.tiles), &directory->tiles};
  products_.multiply_groups({sorted, hidden, rows, {.ready = scales}}, experts_.routed.gate_up,
                            {Finish::kGated, at<uint8_t>(scratch_.inner), shape_.width}, groups, tile_tokens_,
                            grouped_label("up", experts_.routed.gate_up));
  products_.multiply_groups({inner, shape_.width, rows}, experts_.routed.down,
                            {Finish::kActivation, at<uint8_t>(scratch_.sorted), hidden}, groups, tile_tokens_,
                            grouped_label("down", experts_.routed.down));
  if (!experts_.shared) return {choices, shape_.active, sorted};
  products_.multiply(ProductSource(in_), experts_.shared->gate_up,
                     {Finish::kGated, at<uint8_t>(scratch_.inner), shape_.shared_width});
  products_.multiply({inner, shape_.shared_width, in_.count}, experts_.shared->down,
                     {Finish::kActivation, at<uint8_t>(scratch_.shared_out), hidden});
  return {choices, shape_.active, sorted, at<Bf16>(scratch_.shared_out)};
}

}  // namespace lockstep::cuda
