#include "backend/cuda/gemm/gemm.h"

#include <algorithm>
#include <bit>
#include <string>
#include <utility>

#include "backend/cuda/gemm/native/arguments.h"
#include "backend/cuda/gemm/tensor_maps.h"

namespace lockstep::cuda {
namespace {

constexpr int kQuantizedBytes = 64 << 20;
constexpr int kMostQuantizedTokens = 4096;

Label label_of(const GemmTask& task, const std::string& kernel) {
  const GemmShape& shape = task.shape;
  const double tiles = static_cast<double>(shape.row_tiles) * shape.k_tiles;
  return {fmt::format("{} {}x{} {}", packing_name(shape.packing), shape.row_tiles * kTileRows,
                      shape.k_tiles * kTileCols, kernel),
          tiles * weight_tile_bytes(shape.packing), 2 * tiles * kTileRows * kTileCols * task.tokens};
}

Label label_of(const GemmArgs& args) {
  const GemmPlan& plan = args.plan;
  return label_of(args, plan.kernel == GemmKernel::kMma ? fmt::format("mma{}", plan.tile_tokens)
                                                        : fmt::format("wgmma{}/{}", plan.tile_tokens, plan.splits));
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

GemmArgs gemm_args(const GemmInput& in, const PackedSubmatrix& sub, const Gemms::Target& target, const GemmPlan& plan) {
  GemmArgs args{gemm_task(in, sub, target)};
  args.plan = plan;
  args.weights = weights_map(sub.weight_tiles, sub.shape, plan);
  args.inputs = inputs_map(in.rows, in.stride, in.tokens, sub.shape, plan);
  return args;
}

// In an FP8 GEMV every block quantises all inputs for itself. Above four tokens, a separate launch is quicker.
bool runs_as_gemv(const Submatrix& sub, int tokens) {
  constexpr int kFp8GemvTokens = 4;
  if (sub.shape.packing == Packing::kNativeFp8) return tokens <= kFp8GemvTokens;
  return tokens <= kGemvTokens && sub.input == InputType::kBf16;
}

int output_bytes(Epilogue epilogue) { return epilogue == Epilogue::kFloat ? 4 : 2; }

// A submatrix can start at any output, but TMA stores only to multiples of 16 bytes.
bool is_ragged(const Gemms::Target& target) {
  return target.epilogue == Epilogue::kActivation && reinterpret_cast<uintptr_t>(target.rows) % 16 != 0;
}

// How many tokens one launch takes. Quantised inputs must fit their buffer, and a ragged result the partials buffer.
int most_tokens(const Submatrix& sub, const Gemms::Target& target) {
  int64_t most = is_ragged(target) ? kPartialsBytes / (int64_t{4} * kTileRows * sub.shape.row_tiles) : INT32_MAX;
  if (sub.input != InputType::kBf16) {
    const unsigned fitting = kQuantizedBytes / (sub.shape.k_tiles * kTileCols * (is_native(sub.shape.packing) ? 1 : 2));
    most = std::min<int64_t>({most, kMostQuantizedTokens, std::bit_floor(fitting)});
  }
  return static_cast<int>(std::max<int64_t>(most, kGemvTokens));
}

}  // namespace

Gemms::Gemms(Gpu& gpu) : gpu_(gpu) {
  if (gpu.activation_bits() == 16) return;
  quantized_ = gpu.allocate(kQuantizedBytes);
  quantized_scales_ = gpu.allocate(int64_t{kMostQuantizedTokens} * sizeof(float));
}

GemmInput Gemms::quantize(const GemmInput& in, const Submatrix& sub) {
  const int stride = sub.shape.k_tiles * kTileCols;
  const QuantizeArgs args{nullptr,   in.rows,         in.stride, sub.inputs,
                          in.scales, quantized_.as(), stride,    quantized_scales_.as<float>()};
  gpu_.launch(quantize_kernel(sub.input, is_native(sub.shape.packing)), in.tokens, 1, args,
              {"quantize", 3.0 * in.tokens * sub.inputs});
  return {quantized_.as<Bf16>(), stride, in.tokens, {.ready = args.out_scales}};
}

GemmArgs Gemms::prepare(const GemmInput& in, const PackedSubmatrix& sub, const Target& target) const {
  return gemm_args(in, sub, target, plan_gemm(sub.shape, in.tokens, target.epilogue, gpu_.features()));
}

void Gemms::multiply_groups(const GemmInput& in, const PackedSubmatrix& sub, const Target& target, GemmGroups groups,
                            int tile_tokens, Label label) {
  GemmArgs args =
      gemm_args(in, sub, target, plan_grouped_gemm(sub.shape, tile_tokens, target.epilogue, gpu_.features()));
  args.groups = groups;
  launch(args, std::move(label));
}

void Gemms::launch(GemmArgs args, Label label) {
  const GemmPlan& plan = args.plan;
  const bool is_mma = plan.kernel == GemmKernel::kMma;
  if (!is_mma && (args.epilogue == Epilogue::kActivation || args.epilogue == Epilogue::kGated))
    args.staged_out = outputs_map(args);
  const Packing packing = args.shape.packing;
  gpu_.launch(is_mma ? mma_gemm_kernel(packing) : wgmma_gemm_kernel(packing, plan.tile_tokens),
              {plan.blocks, 1, plan.threads, plan.shared_bytes}, args, std::move(label));
}

void Gemms::add_to_gemv(const GemmTask& task, const GemmInput& in, const PackedSubmatrix& sub, bool dependent) {
  GemvMatrix matrix{task};
  matrix.in = in.rows;
  matrix.in_stride = in.stride;
  matrix.in_columns = sub.inputs;
  matrix.part_columns = sub.shape.k_tiles / sub.shape.k_parts * kTileCols;
  matrix.plan = plan_gemv(sub.shape, in.tokens, gpu_.features());
  matrix.weights = weights_map(sub.weight_tiles, sub.shape, matrix.plan);
  gemv_.add(matrix, dependent, label_of(task, fmt::format("gemv/{}", sub.shape.k_parts)));
}

Partials Gemms::launch_partials(GemmArgs args) {
  const int stride = args.shape.row_tiles * kTileRows;
  args.epilogue = Epilogue::kPartials;
  args.out = gpu_.partials();
  args.out_stride = stride;
  args.outputs = stride;
  launch(args, label_of(args));
  return {gpu_.partials(), args.plan.splits, args.tokens, stride, args.row_terms, args.token_scales.ready};
}

void Gemms::launch_fp8(const GemmInput& in, const PackedSubmatrix& sub, const Target& target) {
  const bool can_stage = target.epilogue != Epilogue::kFloat && !is_ragged(target);
  const GemmPlan plan = plan_fp8_gemm(sub.shape, in.tokens, target.epilogue, can_stage, gpu_.features());
  GemmArgs args = gemm_args(in, sub, target, plan);
  if (can_stage && plan.tile_tokens > kWgmmaSmallTokens) args.staged_out = outputs_map(args);
  gpu_.launch(fp8_gemm_kernel(plan.tile_tokens), {plan.blocks, 1, plan.threads, plan.shared_bytes}, args,
              label_of(args));
}

void Gemms::launch_block_scaled(const GemmInput& in, const PackedSubmatrix& sub, const Target& target) {
  const GemmPlan plan = plan_block_scaled_gemm(sub.shape, in.tokens);
  const BlockScaledArgs args{gemm_task(in, sub, target), plan, sub.weight_tiles,
                             reinterpret_cast<const uint8_t*>(in.rows)};
  gpu_.launch(block_scaled_kernel(plan.tile_tokens), {plan.blocks, 1, plan.threads, plan.shared_bytes}, args,
              label_of(args, fmt::format("block-scaled{}", plan.tile_tokens)));
}

void Gemms::multiply(const GemmInput& in, const PackedSubmatrix& sub, const Target& target, bool dependent) {
  if (runs_as_gemv(sub, in.tokens)) return add_to_gemv(gemm_task(in, sub, target), in, sub, dependent);
  const int most = most_tokens(sub, target);
  for (int64_t first = 0; first < in.tokens; first += most) {
    GemmInput piece(in.rows + first * in.stride, in.stride, std::min<int>(most, in.tokens - first), in.scales);
    if (piece.scales.ready != nullptr) piece.scales.ready += first;
    multiply_ready(
        sub.input == InputType::kBf16 ? piece : quantize(piece, sub), sub,
        {target.epilogue, target.rows + first * target.stride * output_bytes(target.epilogue), target.stride});
  }
}

void Gemms::multiply_ready(const GemmInput& in, const PackedSubmatrix& sub, const Target& target) {
  if (sub.shape.packing == Packing::kNativeFp8) return launch_fp8(in, sub, target);
  if (sub.shape.packing == Packing::kNativeNvfp4) return launch_block_scaled(in, sub, target);
  if (in.tokens <= kGemvTokens) return add_to_gemv(gemm_task(in, sub, target), in, sub, true);
  const GemmArgs args = prepare(in, sub, target);
  if (args.plan.kernel == GemmKernel::kMma) return launch(args, label_of(args));
  if (args.plan.splits == 1 && !is_ragged(target)) return launch(args, label_of(args));
  const Partials partials = launch_partials(args);
  gpu_.launch(split_k_reduce_kernel(), {in.tokens, ceil_div(sub.outputs, 4 * 256)},
              ReduceArgs{nullptr, partials, target.epilogue, target.rows, target.stride, sub.outputs},
              {"split-K reduce"});
}

void Gemms::multiply_matrix(const GemmInput& in, const DeviceMatrix& matrix, const Target& target) {
  for (const PackedSubmatrix& sub : matrix.submatrices) {
    const int64_t offset = int64_t{sub.first_output} * output_bytes(target.epilogue);
    multiply(in, sub, {target.epilogue, target.rows + offset, target.stride}, sub.first_output == 0);
  }
}

bool Gemms::fuses_rms_norm(const DeviceMatrix& matrix, int tokens) {
  return matrix.submatrices.size() == 1 && runs_as_gemv(matrix.submatrices[0], tokens);
}

void Gemms::multiply_add(const GemmInput& in, const DeviceMatrix& matrix, NormalizeArgs& ending, float* square_sums) {
  const Target update{Epilogue::kActivation, reinterpret_cast<uint8_t*>(ending.normalized), ending.width};
  const PackedSubmatrix& first = matrix.submatrices[0];
  if (fuses_rms_norm(matrix, in.tokens)) {
    GemmTask task = gemm_task(in, first, update);
    task.epilogue = Epilogue::kAddToResidual;
    task.residual = ending.residual;
    task.norm_weight = ending.weight;
    task.square_sums = square_sums;
    add_to_gemv(task, in, first, true);
  } else if (matrix.submatrices.size() == 1 && first.input == InputType::kBf16 &&
             plan_gemm(first.shape, in.tokens, update.epilogue, gpu_.features()).splits > 1) {
    ending.partials = launch_partials(prepare(in, first, update));
  } else {
    multiply_matrix(in, matrix, update);
    ending.update = ending.normalized;
  }
}

}  // namespace lockstep::cuda
