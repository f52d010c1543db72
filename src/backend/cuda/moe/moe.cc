#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "backend/common/validation.h"
#include "backend/cuda/gemm/mma/arguments.h"
#include "backend/cuda/moe/decode.h"
#include "backend/cuda/moe/grouped.h"
#include "backend/cuda/moe/weights.h"
#include "backend/cuda/operations.h"

namespace lockstep::cuda {
namespace {

double weights_of(const Submatrix& sub) {
  return static_cast<double>(sub.shape.row_tiles) * sub.shape.k_tiles * kTileRows * kTileCols;
}

// The launches of one call of an expert layer. Routing stays on the GPU, so they depend on the token count alone.
class ExpertLayer {
 public:
  ExpertLayer(Gpu& gpu, Gemms& gemms, const DeviceExperts& experts, const DeviceRows& in, const DeviceRows& routed_by,
              ExpertTraffic* traffic);

  void keep_experts(StepRunner& runner) {
    kept_ = {runner.next_routed_experts(in_.count, shape_.active), runner.step().routed_experts};
  }
  bool is_decode() const { return in_.count <= kGemvTokens; }
  // One launch, which also adds to the residual. With no norm in `ending`, it overwrites it.
  void run_decode(const NormalizeArgs& ending, float* square_sums);
  // Routing and grouped GEMMs. A later kernel adds the experts' outputs.
  ExpertOutputs run_grouped();

 private:
  template <class T>
  T* at(int64_t offset) const {
    return reinterpret_cast<T*>(gpu_.workspace().as() + offset);
  }
  double reached_experts() const;
  Label grouped_label(const char* name, const PackedSubmatrix& sub) const;
  Label experts_label(const char* kernel) const;
  Label decode_label() const;

  void route(int tile_tokens = 0, int tile_unit = 0, const GroupedInputs& grouped = {});
  void fetch_misses();
  void run_wgmma();
  void run_mma();

  Gpu& gpu_;
  Gemms& gemms_;
  const DeviceExperts& experts_;
  const DeviceRows& in_;
  const DeviceRows& routed_by_;
  ExpertTraffic* const traffic_;
  const ExpertShape shape_;
  const ExpertWorkspace offsets_;
  KeptExperts kept_;
};

ExpertLayer::ExpertLayer(Gpu& gpu, Gemms& gemms, const DeviceExperts& experts, const DeviceRows& in,
                         const DeviceRows& routed_by, ExpertTraffic* traffic)
    : gpu_(gpu),
      gemms_(gemms),
      experts_(experts),
      in_(in),
      routed_by_(routed_by),
      traffic_(traffic),
      shape_(experts.shape),
      offsets_(plan_expert_workspace(shape_, in.width, in.count)) {}

// How many different experts the tokens are expected to choose if routing is uniform. It serves only the profile.
double ExpertLayer::reached_experts() const {
  return shape_.experts * (1 - std::pow(1 - static_cast<double>(shape_.active) / shape_.experts, in_.count));
}

Label ExpertLayer::grouped_label(const char* name, const PackedSubmatrix& sub) const {
  return {fmt::format("experts {} {} grouped", name, packing_name(sub.shape.packing)),
          reached_experts() * static_cast<double>(sub.weight_bytes()), 2 * weights_of(sub) * in_.count * shape_.active};
}

Label ExpertLayer::experts_label(const char* kernel) const {
  Label label{fmt::format("experts {} {}", packing_name(experts_.routed.gate_up.shape.packing), kernel)};
  const auto count = [&](const Submatrix& sub, double reached, int uses) {
    label.bytes += reached * static_cast<double>(sub.weight_bytes());
    label.flops += 2 * weights_of(sub) * in_.count * uses;
  };
  for (const Submatrix& sub : {experts_.routed.gate_up, experts_.routed.down})
    count(sub, reached_experts(), shape_.active);
  if (!experts_.shared) return label;
  for (const Submatrix& sub : {experts_.shared->gate_up, experts_.shared->down}) count(sub, 1, 1);
  return label;
}

Label ExpertLayer::decode_label() const {
  Label label = experts_label("decode");
  for (const Submatrix& sub : experts_.router.submatrices) {
    label.bytes += static_cast<double>(sub.weight_bytes());
    label.flops += 2 * weights_of(sub) * in_.count;
  }
  return label;
}

void ExpertLayer::route(int tile_tokens, int tile_unit, const GroupedInputs& grouped) {
  gemms_.multiply_matrix(GemmInput(routed_by_), experts_.router,
                         {Epilogue::kFloat, at<uint8_t>(offsets_.logits), offsets_.logit_stride});
  RouteArgs args = experts_.route_args();
  args.logits = at<float>(offsets_.logits);
  args.logit_stride = offsets_.logit_stride;
  args.tokens = in_.count;
  args.tile_tokens = tile_tokens;
  args.tile_unit = tile_unit;
  args.grouped = grouped;
  args.choices = at<ExpertChoice>(offsets_.choices);
  args.directory = at<ExpertDirectory>(offsets_.directory);
  args.tiles = at<ExpertTile>(offsets_.tiles);
  args.counters = gpu_.counters();
  args.traffic = traffic_;
  args.kept = kept_;
  // Four warps do not slow one another. More share a block only when half of the SMs have one.
  args.block_tokens = std::clamp(ceil_div(2 * in_.count, gpu_.features().sms), 4, kMaxExperts / 32);
  const Grid grid{ceil_div(in_.count, args.block_tokens), grouped.lists != nullptr ? 2 : 1, kMaxExperts};
  gpu_.launch(route_kernel(), grid, args, {"route"});
  if (experts_.is_cached()) fetch_misses();
}

void ExpertLayer::fetch_misses() {
  FetchArgs args = experts_.fetch_args();
  args.misses = &at<ExpertDirectory>(offsets_.directory)->misses;
  const auto fetch = [&] { gpu_.launch(fetch_experts_kernel(), {gpu_.features().sms}, args, {"fetch experts"}); };
  if (!experts_.file) return fetch();
  const int most_misses = std::min(shape_.experts, in_.count * shape_.active);
  args.is_staged = true;
  for (int round = 0; args.first_miss < most_misses; ++round, args.first_miss = args.end_miss) {
    args.host = experts_.file->stage_round(round);
    args.end_miss = args.first_miss + experts_.file->round_experts();
    fetch();
  }
}

void ExpertLayer::run_decode(const NormalizeArgs& ending, float* square_sums) {
  // Routing runs first only to fetch missing experts or to report them. The decode kernel makes the same choices.
  if (experts_.is_cached() || kept_.first != nullptr) route();
  launch_moe_decode(gpu_, experts_,
                    {.places = experts_.is_cached() ? at<ExpertDirectory>(offsets_.directory)->place : nullptr,
                     .in = in_.normalized(),
                     .token_scales = in_.token_scales,
                     .routed_by = routed_by_.normalized(),
                     .routed_by_scales = routed_by_.token_scales,
                     .residual = ending.residual,
                     .norm_weight = ending.weight,
                     .normalized = ending.normalized,
                     .square_sums = square_sums},
                    in_.count, decode_label());
}

ExpertOutputs ExpertLayer::run_grouped() {
  gpu_.features().has(kWgmma) ? run_wgmma() : run_mma();
  return {at<ExpertChoice>(offsets_.choices), shape_.active, at<Bf16>(offsets_.sorted),
          experts_.shared ? at<Bf16>(offsets_.shared_out) : nullptr};
}

void ExpertLayer::run_wgmma() {
  const PackedExpert shared = experts_.shared.value_or(PackedExpert{});
  const GroupedPlan plan = plan_grouped_experts(shape_, {experts_.routed.gate_up, experts_.routed.down},
                                                {shared.gate_up, shared.down}, in_.count, gpu_.features());
  route(plan.tile_tokens, plan.tile_unit,
        {.lists = at<int32_t>(offsets_.lists),
         .progress = at<int32_t>(offsets_.progress),
         .shared_tiles = plan.shared_tiles,
         .token_scales = in_.token_scales,
         .ready_scales = at<float>(offsets_.token_scales),
         .rows = in_.normalized(),
         .hidden = in_.width,
         .quantized = experts_.is_native() ? at<uint8_t>(offsets_.quantized) : nullptr});
  launch_grouped_experts(gpu_, experts_, plan, offsets_, in_, experts_label("grouped"));
}

// A launch for each of the four matrices.
void ExpertLayer::run_mma() {
  const int tile = grouped_mma_tile(in_.count * shape_.active / shape_.experts);
  route(kMmaTiles.at(tile).tokens, 16,
        {.lists = at<int32_t>(offsets_.lists),
         .progress = at<int32_t>(offsets_.progress),
         .token_scales = in_.token_scales,
         .ready_scales = at<float>(offsets_.token_scales)});
  const int hidden = in_.width;
  ExpertGroups groups{at<ExpertTile>(offsets_.tiles), &at<ExpertDirectory>(offsets_.directory)->tiles,
                      at<int32_t>(offsets_.lists)};
  gemms_.multiply_groups({in_.normalized(), hidden, in_.count, {.ready = at<float>(offsets_.token_scales)}},
                         experts_.routed.gate_up, {Epilogue::kGated, at<uint8_t>(offsets_.inner), shape_.width}, groups,
                         tile, grouped_label("up", experts_.routed.gate_up));
  groups.rank_rows = in_.count;
  gemms_.multiply_groups({at<Bf16>(offsets_.inner), shape_.width, in_.count}, experts_.routed.down,
                         {Epilogue::kActivation, at<uint8_t>(offsets_.sorted), hidden}, groups, tile,
                         grouped_label("down", experts_.routed.down));
  if (!experts_.shared) return;
  gemms_.multiply(GemmInput(in_), experts_.shared->gate_up,
                  {Epilogue::kGated, at<uint8_t>(offsets_.shared_inner), shape_.shared_width});
  gemms_.multiply({at<Bf16>(offsets_.shared_inner), shape_.shared_width, in_.count}, experts_.shared->down,
                  {Epilogue::kActivation, at<uint8_t>(offsets_.shared_out), hidden});
}

const DeviceExperts& checked_experts(const Experts& experts, const Rows& in, const Rows& routed_by) {
  const auto& layer = static_cast<const DeviceExperts&>(experts);
  for (const Rows* rows : {&in, &routed_by}) {
    require_kind(*rows, RowsKind::kNormalized);
    check_rows(*rows, in.count, layer.router.inputs);
  }
  return layer;
}

}  // namespace

void CudaOperations::experts_add_normalize(const Rows& in, const Experts& experts, Rows& residual, const Norm& norm,
                                           Rows& normalized) {
  ExpertLayer layer(gpu_, gemms_, checked_experts(experts, in, in), device_rows(in), device_rows(in),
                    traffic_.as<ExpertTraffic>());
  check_rows(residual, in.count, in.width);
  require_distinct(in, normalized);
  NormalizeArgs ending = prepare_normalize(residual, norm, normalized);
  if (in.count == 0) return;
  layer.keep_experts(runner_);
  if (layer.is_decode()) return layer.run_decode(ending, defer_scales(normalized, norm));
  ending.experts = layer.run_grouped();
  launch_normalize(ending, in.count);
}

void CudaOperations::mix_experts(const Rows& in, const Rows& routed_by, const Experts& experts, Rows& branch) {
  const DeviceExperts& weights = checked_experts(experts, in, routed_by);
  ExpertLayer layer(gpu_, gemms_, weights, device_rows(in), device_rows(routed_by), traffic_.as<ExpertTraffic>());
  float* out = device_rows(branch).floats();
  runner_.will_write(branch, in.count, in.width);
  if (in.count == 0) return;
  layer.keep_experts(runner_);
  if (layer.is_decode()) return layer.run_decode({.residual = out}, nullptr);
  const MixArgs args{.experts = layer.run_grouped(), .branch = out, .width = in.width};
  gpu_.launch(mix_kernel(), {in.count}, args, {"mix experts", 2.0 * in.count * in.width * (weights.shape.active + 3)});
}

ExpertTraffic CudaOperations::expert_traffic() {
  ExpertTraffic traffic;
  gpu_.copy(&traffic, traffic_.as(), sizeof(traffic));
  gpu_.synchronize();
  return traffic;
}

}  // namespace lockstep::cuda
