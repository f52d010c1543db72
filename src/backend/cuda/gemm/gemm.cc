#include "backend/cuda/gemm/gemm.h"

#include <algorithm>
#include <bit>
#include <string>
#include <utility>
#include <vector>

#include "backend/cuda/gemm/mma/arguments.h"
#include "backend/cuda/gemm/native/arguments.h"
#include "backend/cuda/gemm/reorder_arguments.h"
#include "backend/cuda/gemm/tensor_maps.h"
#include "backend/cuda/gemm/wgmma/arguments.h"

namespace lockstep::cuda {
namespace {

constexpr int kQuantizedBytes = 128 << 20;
constexpr int kMostQuantizedTokens = 16384;

Label label_of(const GemmTask& task, const std::string& kernel) {
  const GemmShape& shape = task.shape;
  const double tiles = static_cast<double>(shape.row_tiles) * shape.k_tiles;
  return {fmt::format("{} {}x{} {}", packing_name(shape.packing), shape.row_tiles * kTileRows,
                      shape.k_tiles * kTileCols, kernel),
          tiles * weight_tile_bytes(shape.packing), 2 * tiles * kTileRows * kTileCols * task.tokens};
}

GemmTask gemm_task(const GemmInput& in, const PackedSubmatrix& sub, const Gemms::Target& target) {
  return {.row_terms = sub.row_terms,
          .block_scales = sub.block_scales,
          .token_scales = in.scales,
          .epilogue = target.epilogue,
          .gate = gate_curve(sub.gating),
          .out = target.rows,
          .out_stride = target.stride,
          .outputs = sub.outputs,
          .tokens = in.tokens,
          .shape = sub.shape};
}

GemmTask partials_task(const GemmInput& in, const PackedSubmatrix& sub, float* planes) {
  const int stride = sub.shape.row_tiles * kTileRows;
  GemmTask task = gemm_task(in, sub, {Epilogue::kPartials, reinterpret_cast<uint8_t*>(planes), stride});
  task.outputs = stride;
  return task;
}

Partials partials_of(const GemmTask& task, int splits) {
  return {static_cast<float*>(task.out), splits, task.tokens, task.out_stride, task.row_terms, task.token_scales.ready};
}

bool runs_as_gemv(const Submatrix& sub, int tokens) {
  if (sub.shape.packing == Packing::kNativeFp8) return tokens <= kFp8GemvTokens;
  return tokens <= kGemvTokens && sub.input == InputType::kBf16;
}

GemmInput in_stored_order(Gpu& gpu, const GemmInput& in, const PackedSubmatrix& sub) {
  if (!sub.reorders_inputs) return in;
  const Grid grid{in.tokens, 1, in.tokens > kGemvTokens ? 256 : 512, 2 * sub.inputs};
  gpu.launch(reorder_kernel(), grid,
             ReorderArgs{nullptr, in.rows, in.stride, sub.inputs, sub.column_order, sub.reordered_inputs},
             {fmt::format("reorder {}", sub.inputs), 4.0 * in.tokens * sub.inputs});
  return {sub.reordered_inputs, sub.inputs, in.tokens, in.scales};
}

int output_bytes(Epilogue epilogue) { return epilogue == Epilogue::kFloat ? 4 : 2; }

// A submatrix can start at any output, but TMA stores only to multiples of 16 bytes.
bool is_ragged(const Gemms::Target& target) {
  return target.epilogue == Epilogue::kActivation && reinterpret_cast<uintptr_t>(target.rows) % 16 != 0;
}

// How many tokens one launch takes. Quantised and reordered inputs must fit their buffer, and a ragged result the
// partials buffer.
int most_tokens(const Submatrix& sub, const Gemms::Target& target) {
  int64_t most = is_ragged(target) ? kPartialsBytes / (int64_t{4} * kTileRows * sub.shape.row_tiles) : INT32_MAX;
  if (sub.input != InputType::kBf16) {
    const unsigned fitting = kQuantizedBytes / (sub.shape.k_tiles * kTileCols * (is_native(sub.shape.packing) ? 1 : 2));
    most = std::min<int64_t>({most, kMostQuantizedTokens, std::bit_floor(fitting)});
  }
  if (sub.reorders_inputs) {
    most = std::min<int64_t>(most, std::bit_floor<uint32_t>(Packer::kStageBytes / sizeof(Bf16) / sub.inputs));
  }
  return static_cast<int>(std::max<int64_t>(most, kGemvTokens));
}

Gemms::Target part_of(const Gemms::Target& target, const Submatrix& sub) {
  return {target.epilogue, target.rows + int64_t{sub.first_output} * output_bytes(target.epilogue), target.stride};
}

WgmmaProblem problem_of(const Submatrix& sub, int tokens, const Gemms::Target& target) {
  return {sub.shape, tokens, target.epilogue, !is_ragged(target)};
}

}  // namespace

GemmInput GemmInput::piece(int first, int count) const {
  GemmInput part(rows + int64_t{first} * stride, stride, std::min(count, tokens - first), scales);
  if (scales.ready != nullptr) part.scales.ready += first;
  return part;
}

Gemms::Gemms(Gpu& gpu) : gpu_(gpu) {
  if (gpu.activation_bits() == 16) return;
  quantized_ = gpu.allocate(kQuantizedBytes);
  quantized_scales_ = gpu.allocate(int64_t{kMostQuantizedTokens} * sizeof(float));
}

GemmInput Gemms::ready_inputs(const GemmInput& in, const PackedSubmatrix& sub) {
  if (sub.input == InputType::kBf16) return in_stored_order(gpu_, in, sub);
  const int stride = sub.shape.k_tiles * kTileCols;
  const QuantizeArgs args{nullptr,   in.rows,         in.stride, sub.inputs,
                          in.scales, quantized_.as(), stride,    quantized_scales_.as<float>()};
  const Fp8Rows wanted{args.out, stride, args.out_scales};
  const bool is_quantized =
      sub.shape.packing == Packing::kNativeFp8 && norm_.release_quantizing(in.rows, in.tokens, wanted);
  if (!is_quantized) {
    gpu_.launch(quantize_kernel(sub.input, is_native(sub.shape.packing), sub.inputs), in.tokens, 1, args,
                {fmt::format("quantize {}", sub.inputs), 3.0 * in.tokens * sub.inputs});
  }
  return {quantized_.as<Bf16>(), stride, in.tokens, {.ready = args.out_scales}};
}

void Gemms::multiply_groups(const GemmInput& in, const PackedSubmatrix& sub, const Target& target,
                            const ExpertGroups& groups, int tile, Label label) {
  const MmaPlan plan = plan_grouped_mma(sub.shape, tile, gpu_.features());
  launch_mma({gemm_task(in, sub, target), plan, groups}, in, sub, std::move(label));
}

void Gemms::launch_mma(MmaArgs args, const GemmInput& in, const PackedSubmatrix& sub, Label label) {
  const MmaPlan& plan = args.plan;
  args.weights = sub.weight_tiles;
  args.in = in.rows;
  args.in_stride = in.stride;
  args.totals = reinterpret_cast<float4*>(gpu_.partials());
  gpu_.launch(mma_kernel(plan.tile), {plan.blocks, 1, plan.threads, plan.stages * plan.stage_bytes}, args,
              std::move(label));
}

std::optional<Partials> Gemms::multiply_by_mma(const GemmInput& in, const PackedSubmatrix& sub, const Target& target,
                                               Epilogue use) {
  const MmaPlan plan = plan_mma(sub.shape, in.tokens, use, gpu_.features());
  const MmaTile& tile = kMmaTiles.at(plan.tile);
  const GemmTask task = plan.splits > 1 ? partials_task(in, sub, gpu_.partials()) : gemm_task(in, sub, target);
  launch_mma({task, plan}, in, sub,
             label_of(task, fmt::format("mma{}x{}/{}", tile.row_tiles() * kTileRows, tile.tokens, plan.splits)));
  return plan.splits > 1 ? std::optional(partials_of(task, plan.splits)) : std::nullopt;
}

void Gemms::add_to_gemv(const GemmTask& task, const GemmInput& in, const PackedSubmatrix& sub, bool dependent) {
  gemv_.add({task, sub.weight_tiles, in.rows, in.stride, sub.inputs, dependent},
            label_of(task, fmt::format("gemv/{}", sub.shape.k_parts)));
}

void Gemms::launch_wgmma(const GemmTask& task, const GemmInput& in, const PackedSubmatrix& sub, const WgmmaPlan& plan,
                         bool runs_beside) {
  const WgmmaTile& tile = plan.tile;
  const Packing packing = sub.shape.packing;
  WgmmaArgs args{task, plan, runs_beside, weights_map(sub.weight_tiles, sub.shape, tile),
                 inputs_map(in.rows, in.stride, in.tokens, sub.shape, tile)};
  if (plan.staged_bytes > 0) args.staged_out = outputs_map(task, tile.tokens);
  gpu_.launch(packing == Packing::kNativeFp8 ? fp8_gemm_kernel(tile) : expanding_gemm_kernel(packing, tile),
              {plan.blocks, 1, plan.threads, plan.shared_bytes, tile.cluster()}, args,
              label_of(task, fmt::format("wgmma{}x{}/{}", tile.groups * kGroupRows, tile.tokens, plan.splits)));
}

Partials Gemms::launch_partials(const GemmInput& in, const PackedSubmatrix& sub, const WgmmaPlan& plan) {
  const GemmTask task = partials_task(in, sub, gpu_.partials());
  launch_wgmma(task, in, sub, plan);
  return partials_of(task, plan.splits);
}

void Gemms::launch_reduction(const Partials& partials, const PackedSubmatrix& sub, const Target& target) {
  gpu_.launch(split_k_reduce_kernel(), {partials.tokens, ceil_div(sub.outputs, 4 * 256)},
              ReduceArgs{nullptr, partials, target.epilogue, target.rows, target.stride, sub.outputs},
              {"split-K reduce"});
}

void Gemms::launch_block_scaled(const GemmInput& in, const PackedSubmatrix& sub, const Target& target) {
  const BlockScaledPlan plan = plan_block_scaled_gemm(sub.shape, in.tokens);
  const BlockScaledArgs args{gemm_task(in, sub, target), plan, sub.weight_tiles,
                             reinterpret_cast<const uint8_t*>(in.rows)};
  gpu_.launch(block_scaled_kernel(plan.tile_tokens), {plan.blocks, 1, plan.threads, plan.shared_bytes}, args,
              label_of(args, fmt::format("block-scaled{}", plan.tile_tokens)));
}

void Gemms::multiply(const GemmInput& in, const PackedSubmatrix& sub, const Target& target, bool dependent) {
  if (runs_as_gemv(sub, in.tokens)) {
    return add_to_gemv(gemm_task(in, sub, target), in_stored_order(gpu_, in, sub), sub, dependent);
  }
  const int most = most_tokens(sub, target);
  for (int64_t first = 0; first < in.tokens; first += most) {
    multiply_ready(
        ready_inputs(in.piece(static_cast<int>(first), most), sub), sub,
        {target.epilogue, target.rows + first * target.stride * output_bytes(target.epilogue), target.stride});
  }
}

void Gemms::multiply_ready(const GemmInput& in, const PackedSubmatrix& sub, const Target& target) {
  const bool is_fp8 = sub.shape.packing == Packing::kNativeFp8;
  const GemmTask task = gemm_task(in, sub, target);
  if (sub.shape.packing == Packing::kNativeNvfp4) return launch_block_scaled(in, sub, target);
  if (!is_fp8 && in.tokens <= kGemvTokens) return add_to_gemv(task, in, sub, true);
  if (!gpu_.features().has(kWgmma)) {
    if (const auto partials = multiply_by_mma(in, sub, target, target.epilogue))
      launch_reduction(*partials, sub, target);
    return;
  }
  const WgmmaPlan plan = plan_wgmma_gemm(problem_of(sub, in.tokens, target), gpu_.features());
  if (is_fp8 || (plan.splits == 1 && !is_ragged(target))) return launch_wgmma(task, in, sub, plan);
  launch_reduction(launch_partials(in, sub, plan), sub, target);
}

bool Gemms::multiply_side_by_side(const GemmInput& in, const DeviceMatrix& matrix, const Target& target) {
  const std::vector<PackedSubmatrix>& subs = matrix.submatrices;
  if (subs.size() == 1 || !gpu_.features().has(kWgmma) || in.scales.square_sums != nullptr) return false;
  if (runs_as_gemv(subs[0], in.tokens) || in.tokens > most_tokens(subs[0], target)) return false;
  std::vector<WgmmaPlan> plans = {plan_wgmma_gemm(problem_of(subs[0], in.tokens, target), gpu_.features())};
  if (plans[0].splits > 1) return false;
  for (size_t i = 1; i < subs.size(); ++i) {
    const WgmmaProblem problem = problem_of(subs[i], in.tokens, part_of(target, subs[i]));
    if (subs[i].input != InputType::kBf16 || subs[i].reorders_inputs || !problem.is_aligned) return false;
    const std::optional<WgmmaPlan> plan = plan_beside(problem, plans[0], gpu_.features());
    if (!plan) return false;
    plans.push_back(*plan);
  }
  for (size_t i = 0; i < subs.size(); ++i) {
    if (i + 1 < subs.size()) plans[i].lead_stages = -1;
    const GemmInput ready = ready_inputs(in, subs[i]);
    launch_wgmma(gemm_task(ready, subs[i], part_of(target, subs[i])), ready, subs[i], plans[i], i > 0);
  }
  return true;
}

void Gemms::multiply_matrix(const GemmInput& in, const DeviceMatrix& matrix, const Target& target) {
  if (multiply_side_by_side(in, matrix, target)) return;
  for (const PackedSubmatrix& sub : matrix.submatrices) multiply(in, sub, part_of(target, sub), sub.first_output == 0);
}

bool Gemms::is_one_wgmma(const GemmInput& in, const PackedSubmatrix& sub, const Target& floats) const {
  return gpu_.features().has(kWgmma) && in.tokens > kGemvTokens && in.tokens <= most_tokens(sub, floats);
}

std::optional<Partials> Gemms::multiply_unfinished(const GemmInput& in, const PackedSubmatrix& sub,
                                                   const Target& floats) {
  const GemmInput ready = ready_inputs(in, sub);
  WgmmaPlan plan = plan_wgmma_gemm({sub.shape, in.tokens, Epilogue::kAddToResidual}, gpu_.features());
  if (plan.splits == 1) {
    std::vector<WgmmaPlan> whole = wgmma_plans(problem_of(sub, in.tokens, floats), gpu_.features());
    std::erase_if(whole, [](const WgmmaPlan& one) { return one.splits > 1; });
    plan = std::ranges::min(whole, {}, &WgmmaPlan::cycles);
  }
  plan.lead_stages = -1;
  if (plan.splits > 1) return launch_partials(ready, sub, plan);
  launch_wgmma(gemm_task(ready, sub, floats), ready, sub, plan);
  return std::nullopt;
}

bool Gemms::fuses_rms_norm(const DeviceMatrix& matrix, int tokens) {
  return matrix.submatrices.size() == 1 && runs_as_gemv(matrix.submatrices[0], tokens);
}

void Gemms::multiply_add_normalize(const GemmInput& in, const DeviceMatrix& matrix, NormalizeArgs ending,
                                   float* square_sums) {
  const Target update{Epilogue::kActivation, reinterpret_cast<uint8_t*>(ending.normalized), ending.width};
  const PackedSubmatrix& first = matrix.submatrices[0];
  if (fuses_rms_norm(matrix, in.tokens)) {
    GemmTask task = gemm_task(in, first, update);
    task.epilogue = Epilogue::kAddToResidual;
    task.residual = ending.residual;
    task.norm_weight = ending.weight;
    task.square_sums = square_sums;
    return add_to_gemv(task, in_stored_order(gpu_, in, first), first, true);
  }
  const bool is_one_launch = matrix.submatrices.size() == 1 && in.tokens <= most_tokens(first, update);
  if (is_one_launch && gpu_.features().has(kWgmma) && in.tokens > kGemvTokens) {
    const WgmmaPlan plan = plan_wgmma_gemm({first.shape, in.tokens, Epilogue::kAddToResidual}, gpu_.features());
    const GemmInput ready = ready_inputs(in, first);
    if (plan.splits > 1) {
      ending.partials = launch_partials(ready, first, plan);
    } else {
      launch_wgmma(gemm_task(ready, first, update), ready, first, plan);
    }
  } else if (is_one_launch && !is_native(first.shape.packing) && in.tokens > kGemvTokens) {
    const GemmInput ready = ready_inputs(in, first);
    ending.partials = multiply_by_mma(ready, first, update, Epilogue::kAddToResidual).value_or(Partials{});
  } else {
    multiply_matrix(in, matrix, update);
  }
  if (ending.partials.sums == nullptr) ending.update = ending.normalized;
  norm_.hold(ending, in.tokens);
}

}  // namespace lockstep::cuda
