#include "backend/cuda/gemm/gemm.h"

#include "backend/cuda/gemm/native/arguments.h"
#include "backend/cuda/gemm/tensor_maps.h"

namespace lockstep::cuda {
namespace {

void check_operands(const DeviceRows& in, const DeviceMatrix& matrix, bool gated) {
  in.activations();
  if (in.width != matrix.inputs) fail("rows of {} values cannot meet a matrix of {} columns", in.width, matrix.inputs);
  if (matrix.gated != gated) fail("a gated matrix serves the gated product, and no other");
}

Label label_of(const GemmTask& task, const std::string& kernel) {
  const GemmShape& shape = task.shape;
  const double k_tiles = static_cast<double>(shape.row_tiles) * shape.k_tiles;
  return {fmt::format("{} {}x{} {}", packing_name(shape.packing), shape.row_tiles * kTileRows,
                      shape.k_tiles * kTileCols, kernel),
          k_tiles * weight_tile_bytes(shape.packing), 2 * k_tiles * kTileRows * kTileCols * task.tokens};
}

Label label_of(const GemmArgs& args) {
  const GemmPlan& plan = args.plan;
  return label_of(args, plan.kernel == GemmKernel::kMma ? fmt::format("narrow{}", plan.tile_tokens)
                                                        : fmt::format("wide{}/{}", plan.tile_tokens, plan.splits));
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

// In a matrix of native FP8 every block quantises all the inputs, which for more tokens takes longer than a launch.
bool runs_as_gemv(const Submatrix& sub, int tokens) {
  constexpr int kFp8GemvTokens = 4;
  if (sub.shape.packing == Packing::kNativeFp8) return tokens <= kFp8GemvTokens;
  return tokens <= kGemvTokens && sub.input == InputType::kBf16;
}

int output_bytes(Epilogue epilogue) { return epilogue == Epilogue::kFloat ? 4 : 2; }

// TMA stores activations in whole units of 16 bytes.
bool is_ragged(const Gemms::Target& target) {
  return target.epilogue == Epilogue::kActivation && reinterpret_cast<uintptr_t>(target.rows) % 16 != 0;
}

}  // namespace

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
  gemv_.add(matrix, dependent, label_of(task, fmt::format("chain/{}", sub.shape.k_parts)));
}

Partials Gemms::launch_partials(GemmArgs args) {
  const int stride = args.shape.row_tiles * kTileRows;
  if (int64_t{args.plan.splits} * args.tokens * stride * 4 > Gpu::kPartialBytes) {
    fail("the CUDA back end cannot stack {} rows of a new type at an odd place in a matrix", args.outputs);
  }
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
  if (sub.input == InputType::kBf16) return multiply_ready(in, sub, target);
  const int most = InputQuantizer::most_tokens(sub);
  for (int64_t first = 0; first < in.tokens; first += most) {
    GemmInput piece(in.rows + first * in.stride, in.stride, std::min<int>(most, in.tokens - first), in.scales);
    if (piece.scales.ready != nullptr) piece.scales.ready += first;
    multiply_ready(
        quantizer_.quantize(piece, sub), sub,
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
              ReduceArgs{nullptr, partials, target.epilogue, target.rows, target.stride, sub.outputs}, {"fold"});
}

void Gemms::multiply_matrix(const GemmInput& in, const DeviceMatrix& matrix, const Target& target) {
  for (const PackedSubmatrix& sub : matrix.submatrices) {
    const int64_t offset = int64_t{sub.first_output} * output_bytes(target.epilogue);
    multiply(in, sub, {target.epilogue, target.rows + offset, target.stride}, sub.first_output == 0);
  }
}

void Gemms::project(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& out) {
  check_operands(in, matrix, false);
  runner_.will_write(out, in.count, matrix.outputs);
  if (in.count == 0) return;
  if (out.kind == RowsKind::kFloat) {
    multiply_matrix(GemmInput(in), matrix, {Epilogue::kFloat, reinterpret_cast<uint8_t*>(out.floats()), out.stride()});
  } else {
    multiply_matrix(GemmInput(in), matrix,
                    {Epilogue::kActivation, reinterpret_cast<uint8_t*>(out.activations()), out.stride()});
  }
}

void Gemms::project_gated(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& out) {
  check_operands(in, matrix, true);
  auto* rows = reinterpret_cast<uint8_t*>(out.activations());
  runner_.will_write(out, in.count, matrix.outputs);
  if (in.count == 0) return;
  if (matrix.submatrices.size() == 1)
    return multiply_matrix(GemmInput(in), matrix, {Epilogue::kGated, rows, out.stride()});
  multiply(GemmInput(in), matrix.submatrices[0], {Epilogue::kActivation, rows, out.stride()});
  multiply(GemmInput(in), matrix.submatrices[1], {Epilogue::kActivation, gpu_.workspace().as(), out.stride()});
  const GateCurve curve = gate_curve(matrix.submatrices[0].gating);
  gpu_.launch(gate_pair_kernel(), {in.count},
              GatePairArgs{nullptr, out.activations(), gpu_.workspace().as<Bf16>(), out.stride(), curve}, {"gate"});
}

void Gemms::project_add_normalize(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& residual,
                                  const Norm& norm, DeviceRows& normalized) {
  check_operands(in, matrix, false);
  if (in.count != residual.count || matrix.outputs != residual.width || &in == &normalized) {
    fail("cannot add {} rows of {} to {} rows of {}", in.count, matrix.outputs, residual.count, residual.width);
  }
  NormalizeArgs ending = prepare_normalize(residual, norm, normalized);
  if (in.count == 0) return;
  const Target update{Epilogue::kActivation, reinterpret_cast<uint8_t*>(ending.normalized), residual.width};
  const GemmInput source(in);
  const PackedSubmatrix& first = matrix.submatrices[0];
  if (matrix.submatrices.size() == 1 && runs_as_gemv(first, in.count)) {
    GemmTask task = gemm_task(source, first, update);
    task.epilogue = Epilogue::kAddToResidual;
    task.residual = ending.residual;
    task.norm_weight = ending.weight;
    task.square_sums = defer_scales(normalized, in.count, norm);
    return add_to_gemv(task, source, first, true);
  }
  if (matrix.submatrices.size() == 1 && first.input == InputType::kBf16 &&
      plan_gemm(first.shape, in.count, update.epilogue, gpu_.features()).splits > 1) {
    ending.partials = launch_partials(prepare(source, first, update));
  } else {
    multiply_matrix(GemmInput(in), matrix, update);
    ending.update = ending.normalized;
  }
  launch_normalize(ending, in.count);
}

NormalizeArgs Gemms::prepare_normalize(const DeviceRows& residual, const Norm& norm, DeviceRows& normalized) {
  if (residual.width % kTileCols != 0) {
    fail("the CUDA back end needs a hidden size that is a multiple of {}, not {}", kTileCols, residual.width);
  }
  const NormalizeArgs args{.residual = residual.floats(),
                           .width = residual.width,
                           .weight = values_of(norm.weight, residual.width),
                           .epsilon = norm.epsilon,
                           .normalized = normalized.activations(),
                           .scales = normalized.ready_scales()};
  runner_.will_write(normalized, residual.count, residual.width, {.ready = args.scales});
  return args;
}

float* Gemms::defer_scales(DeviceRows& normalized, int tokens, const Norm& norm) {
  runner_.will_write(normalized, tokens, normalized.width,
                     {nullptr, normalized.square_sums(), normalized.width / kNormGroup, norm.epsilon});
  return normalized.square_sums();
}

void Gemms::launch_normalize(const NormalizeArgs& args, int tokens) {
  const int threads = std::min(round_up(args.width / 4, 32), tokens <= gpu_.features().sms ? 1024 : 256);
  gpu_.launch(normalize_kernel(), {tokens, 1, threads, args.width / kNormGroup * 4}, args,
              {"normalize", 12.0 * tokens * args.width});
}

void Gemms::launch_embed(const EmbedArgs& args, const PackedSubmatrix& table, int tokens) {
  const Packing packing = table.shape.packing;
  const Grid grid{tokens, 1, 1024};
  if (!is_native(packing)) return gpu_.launch(embed_kernel(packing), grid, args, {"embed"});
  gpu_.launch(native_embed_kernel(), grid, NativeEmbedArgs{args, packing, table.block_scales, table.inputs}, {"embed"});
}

void Gemms::normalize(const DeviceRows& residual, const Norm& norm, DeviceRows& normalized) {
  launch_normalize(prepare_normalize(residual, norm, normalized), residual.count);
}

}  // namespace lockstep::cuda
