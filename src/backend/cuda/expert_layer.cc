#include "backend/cuda/expert_layer.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace lockstep::cuda {
namespace {

ExpertMatrix matrix_of(const PackedPanel& panel) { return {panel.slabs, panel.row_terms, panel.shape}; }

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
  route();
  if (is_few()) return run_few(ending, square_sums);
  ending.experts = run_grouped();
  products_.launch_normalize(ending, in_.count);
}

void ExpertLayer::mix(float* branch) {
  route();
  if (is_few()) return run_few({.stream = branch}, nullptr);
  const MixArgs args{.experts = run_grouped(), .branch = branch, .width = in_.width};
  gpu_.launch(mix_kernel(), {in_.count}, args, {"mix experts", 2.0 * in_.count * in_.width * (shape_.active + 3)});
}

// Counts the bytes of as many experts as even routing would reach.
Label ExpertLayer::label(const char* name, const PackedPanel& panel) const {
  const double unchosen = 1 - static_cast<double>(shape_.active) / shape_.experts;
  const double shared = is_few() ? static_cast<double>(shape_.shared_width) / shape_.width : 0;
  const double reached = shape_.experts * (1 - std::pow(unchosen, in_.count)) + shared;
  const double weights = static_cast<double>(panel.shape.row_tiles) * panel.shape.slabs * kSlabRows * kSlabCols;
  return {fmt::format("experts {} {} {}", name, packing_name(panel.shape.packing),
                      is_few() ? "few" : fmt::format("grouped{}", tile_tokens_)),
          reached * static_cast<double>(panel.weight_bytes()), 2 * weights * in_.count * (shape_.active + shared)};
}

void ExpertLayer::route() {
  products_.multiply_panels(ProductSource(routed_by_), experts_.router,
                            {Finish::kFloat, at<uint8_t>(scratch_.logits), scratch_.logit_stride});
  if (is_few() && !experts_.is_cached()) return;
  RouteArgs args = experts_.route_args();
  args.logits = logits();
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
  const int choices = shape_.active + (experts_.shared ? 1 : 0);
  const PackedExpert shared = experts_.shared.value_or(experts_.routed);
  FewExpertsArgs args{.logits = logits(),
                      .routed = matrix_of(experts_.routed.gate_up),
                      .shared = matrix_of(shared.gate_up),
                      .places = experts_.is_cached() ? at<ExpertDirectory>(scratch_.directory)->place : nullptr,
                      .places_per_expert = experts_.places_per_expert,
                      .inner = at<Bf16>(scratch_.inner),
                      .inner_stride = scratch_.inner_stride,
                      .hidden = in_.width,
                      .in = in_.activations(),
                      .token_scales = in_.token_scales,
                      .gate = gate_curve(shape_.gating),
                      .stream = ending.stream,
                      .norm_weight = ending.weight,
                      .normalized = ending.normalized,
                      .square_sums = square_sums};
  args.plan = plan_experts_up(args.routed.shape, args.shared.shape, choices, gpu_.machine());
  gpu_.launch(experts_up_kernel(),
              {ceil_div(scratch_.inner_stride / 8, args.plan.warps), in_.count * choices, 32 * args.plan.warps,
               args.plan.shared_bytes},
              args, label("up", experts_.routed.gate_up));
  args.routed = matrix_of(experts_.routed.down);
  args.shared = matrix_of(shared.down);
  args.plan = plan_experts_down(args.routed.shape, args.shared.shape, choices, gpu_.machine());
  gpu_.launch(experts_down_kernel(), {in_.width / kSlabRows, in_.count, 32 * choices, args.plan.shared_bytes}, args,
              label("down", experts_.routed.down));
}

ExpertOutputs ExpertLayer::run_grouped() {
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
                            label("up", experts_.routed.gate_up));
  products_.multiply_groups({inner, shape_.width, rows}, experts_.routed.down,
                            {Finish::kActivation, at<uint8_t>(scratch_.sorted), hidden}, groups, tile_tokens_,
                            label("down", experts_.routed.down));
  if (!experts_.shared) return {choices, shape_.active, sorted};
  products_.multiply(ProductSource(in_), experts_.shared->gate_up,
                     {Finish::kGated, at<uint8_t>(scratch_.inner), shape_.shared_width});
  products_.multiply({inner, shape_.shared_width, in_.count}, experts_.shared->down,
                     {Finish::kActivation, at<uint8_t>(scratch_.shared_out), hidden});
  return {choices, shape_.active, sorted, at<Bf16>(scratch_.shared_out)};
}

}  // namespace lockstep::cuda
