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

Label label_of(const ProductTask& task, const std::string& kernel) {
  const ProductShape& shape = task.shape;
  const double slabs = static_cast<double>(shape.row_tiles) * shape.slabs;
  return {fmt::format("{} {}x{} {}", packing_name(shape.packing), shape.row_tiles * kSlabRows, shape.slabs * kSlabCols,
                      kernel),
          slabs * slab_bytes(shape.packing), 2 * slabs * kSlabRows * kSlabCols * task.tokens};
}

Label label_of(const ProductArgs& args) {
  const ProductPlan& plan = args.plan;
  return label_of(args, plan.kernel == ProductKernel::kNarrow
                            ? fmt::format("narrow{}", plan.tile_tokens)
                            : fmt::format("wide{}/{}", plan.tile_tokens, plan.splits));
}

ProductTask product_task(const ProductSource& in, const PackedPanel& panel, const Products::Target& target) {
  return {.row_terms = panel.row_terms,
          .block_scales = panel.block_scales,
          .token_scales = in.scales,
          .finish = target.finish,
          .gate = gate_curve(panel.gating),
          .out = target.rows,
          .out_stride = target.stride,
          .outputs = panel.outputs,
          .tokens = in.tokens,
          .shape = panel.shape};
}

ProductArgs product_args(const ProductSource& in, const PackedPanel& panel, const Products::Target& target,
                         const ProductPlan& plan) {
  ProductArgs args{product_task(in, panel, target)};
  args.plan = plan;
  args.weights = weights_map(panel.slabs, panel.shape, plan);
  args.inputs = inputs_map(in.rows, in.stride, in.tokens, panel.shape, plan);
  return args;
}

// In a link of native FP8 every block quantises all the inputs, which for more tokens takes longer than a launch.
bool joins_chain(const Panel& panel, int tokens) {
  constexpr int kFp8ChainTokens = 4;
  if (panel.shape.packing == Packing::kNativeFp8) return tokens <= kFp8ChainTokens;
  return tokens <= kNarrowTokens && panel.input == InputType::kBf16;
}

int output_bytes(Finish finish) { return finish == Finish::kFloat ? 4 : 2; }

// TMA stores activations in whole units of 16 bytes.
bool is_ragged(const Products::Target& target) {
  return target.finish == Finish::kActivation && reinterpret_cast<uintptr_t>(target.rows) % 16 != 0;
}

}  // namespace

ProductArgs Products::prepare(const ProductSource& in, const PackedPanel& panel, const Target& target) const {
  return product_args(in, panel, target, plan_product(panel.shape, in.tokens, target.finish, gpu_.machine()));
}

void Products::multiply_groups(const ProductSource& in, const PackedPanel& panel, const Target& target,
                               ProductGroups groups, int tile_tokens, Label label) {
  ProductArgs args =
      product_args(in, panel, target, plan_grouped_product(panel.shape, tile_tokens, target.finish, gpu_.machine()));
  args.groups = groups;
  launch(args, std::move(label));
}

void Products::launch(ProductArgs args, Label label) {
  const ProductPlan& plan = args.plan;
  const bool narrow = plan.kernel == ProductKernel::kNarrow;
  if (!narrow && (args.finish == Finish::kActivation || args.finish == Finish::kGated))
    args.staged_out = outputs_map(args);
  const Packing packing = args.shape.packing;
  gpu_.launch(narrow ? narrow_product_kernel(packing) : wide_product_kernel(packing, plan.tile_tokens),
              {plan.blocks, 1, plan.threads, plan.shared_bytes}, args, std::move(label));
}

void Products::add_link(const ProductTask& task, const ProductSource& in, const PackedPanel& panel, bool dependent) {
  ChainLink link{task};
  link.in = in.rows;
  link.in_stride = in.stride;
  link.in_columns = panel.inputs;
  link.segment_columns = panel.shape.slabs / panel.shape.segments * kSlabCols;
  link.plan = plan_link(panel.shape, in.tokens, gpu_.machine());
  link.weights = weights_map(panel.slabs, panel.shape, link.plan);
  chain_.add(link, dependent, label_of(task, fmt::format("chain/{}", panel.shape.segments)));
}

Partials Products::launch_partials(ProductArgs args) {
  const int stride = args.shape.row_tiles * kSlabRows;
  if (int64_t{args.plan.splits} * args.tokens * stride * 4 > Gpu::kPartialBytes) {
    fail("the CUDA back end cannot stack {} rows of a new type at an odd place in a matrix", args.outputs);
  }
  args.finish = Finish::kPartials;
  args.out = gpu_.partials();
  args.out_stride = stride;
  args.outputs = stride;
  launch(args, label_of(args));
  return {gpu_.partials(), args.plan.splits, args.tokens, stride, args.row_terms, args.token_scales.ready};
}

void Products::launch_fp8(const ProductSource& in, const PackedPanel& panel, const Target& target) {
  const bool can_stage = target.finish != Finish::kFloat && !is_ragged(target);
  const ProductPlan plan = plan_fp8_product(panel.shape, in.tokens, target.finish, can_stage, gpu_.machine());
  ProductArgs args = product_args(in, panel, target, plan);
  if (can_stage && plan.tile_tokens > kWideSmallTokens) args.staged_out = outputs_map(args);
  gpu_.launch(fp8_product_kernel(plan.tile_tokens), {plan.blocks, 1, plan.threads, plan.shared_bytes}, args,
              label_of(args));
}

void Products::launch_block_scaled(const ProductSource& in, const PackedPanel& panel, const Target& target) {
  const ProductPlan plan = plan_block_scaled_product(panel.shape, in.tokens);
  const BlockScaledArgs args{product_task(in, panel, target), plan, panel.slabs,
                             reinterpret_cast<const uint8_t*>(in.rows)};
  gpu_.launch(block_scaled_kernel(plan.tile_tokens), {plan.blocks, 1, plan.threads, plan.shared_bytes}, args,
              label_of(args, fmt::format("block-scaled{}", plan.tile_tokens)));
}

void Products::multiply(const ProductSource& in, const PackedPanel& panel, const Target& target, bool dependent) {
  if (joins_chain(panel, in.tokens)) return add_link(product_task(in, panel, target), in, panel, dependent);
  if (panel.input == InputType::kBf16) return multiply_ready(in, panel, target);
  const int most = InputQuantizer::most_tokens(panel);
  for (int64_t first = 0; first < in.tokens; first += most) {
    ProductSource piece(in.rows + first * in.stride, in.stride, std::min<int>(most, in.tokens - first), in.scales);
    if (piece.scales.ready != nullptr) piece.scales.ready += first;
    multiply_ready(quantizer_.quantize(piece, panel), panel,
                   {target.finish, target.rows + first * target.stride * output_bytes(target.finish), target.stride});
  }
}

void Products::multiply_ready(const ProductSource& in, const PackedPanel& panel, const Target& target) {
  if (panel.shape.packing == Packing::kNativeFp8) return launch_fp8(in, panel, target);
  if (panel.shape.packing == Packing::kNativeNvfp4) return launch_block_scaled(in, panel, target);
  if (in.tokens <= kNarrowTokens) return add_link(product_task(in, panel, target), in, panel, true);
  const ProductArgs args = prepare(in, panel, target);
  if (args.plan.kernel == ProductKernel::kNarrow) return launch(args, label_of(args));
  if (args.plan.splits == 1 && !is_ragged(target)) return launch(args, label_of(args));
  const Partials partials = launch_partials(args);
  gpu_.launch(fold_kernel(), {in.tokens, ceil_div(panel.outputs, 4 * 256)},
              FoldArgs{nullptr, partials, target.finish, target.rows, target.stride, panel.outputs}, {"fold"});
}

void Products::multiply_panels(const ProductSource& in, const DeviceMatrix& matrix, const Target& target) {
  for (const PackedPanel& panel : matrix.panels) {
    const int64_t offset = int64_t{panel.first_output} * output_bytes(target.finish);
    multiply(in, panel, {target.finish, target.rows + offset, target.stride}, panel.first_output == 0);
  }
}

void Products::project(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& out) {
  check_operands(in, matrix, false);
  runner_.will_write(out, in.count, matrix.outputs);
  if (in.count == 0) return;
  if (out.kind == RowsKind::kFloat) {
    multiply_panels(ProductSource(in), matrix,
                    {Finish::kFloat, reinterpret_cast<uint8_t*>(out.floats()), out.stride()});
  } else {
    multiply_panels(ProductSource(in), matrix,
                    {Finish::kActivation, reinterpret_cast<uint8_t*>(out.activations()), out.stride()});
  }
}

void Products::project_gated(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& out) {
  check_operands(in, matrix, true);
  auto* rows = reinterpret_cast<uint8_t*>(out.activations());
  runner_.will_write(out, in.count, matrix.outputs);
  if (in.count == 0) return;
  if (matrix.panels.size() == 1)
    return multiply_panels(ProductSource(in), matrix, {Finish::kGated, rows, out.stride()});
  multiply(ProductSource(in), matrix.panels[0], {Finish::kActivation, rows, out.stride()});
  multiply(ProductSource(in), matrix.panels[1], {Finish::kActivation, gpu_.spill().as(), out.stride()});
  const GateCurve curve = gate_curve(matrix.panels[0].gating);
  gpu_.launch(gate_pair_kernel(), {in.count},
              GatePairArgs{nullptr, out.activations(), gpu_.spill().as<Bf16>(), out.stride(), curve}, {"gate"});
}

void Products::project_add_normalize(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& stream,
                                     const Norm& norm, DeviceRows& normalized) {
  check_operands(in, matrix, false);
  if (in.count != stream.count || matrix.outputs != stream.width || &in == &normalized) {
    fail("cannot add {} rows of {} to {} rows of {}", in.count, matrix.outputs, stream.count, stream.width);
  }
  NormalizeArgs ending = prepare_normalize(stream, norm, normalized);
  if (in.count == 0) return;
  const Target update{Finish::kActivation, reinterpret_cast<uint8_t*>(ending.normalized), stream.width};
  const ProductSource source(in);
  const PackedPanel& first = matrix.panels[0];
  if (matrix.panels.size() == 1 && joins_chain(first, in.count)) {
    ProductTask task = product_task(source, first, update);
    task.finish = Finish::kAddToStream;
    task.stream = ending.stream;
    task.norm_weight = ending.weight;
    task.square_sums = defer_scales(normalized, in.count, norm);
    return add_link(task, source, first, true);
  }
  if (matrix.panels.size() == 1 && first.input == InputType::kBf16 &&
      plan_product(first.shape, in.count, update.finish, gpu_.machine()).splits > 1) {
    ending.partials = launch_partials(prepare(source, first, update));
  } else {
    multiply_panels(ProductSource(in), matrix, update);
    ending.update = ending.normalized;
  }
  launch_normalize(ending, in.count);
}

NormalizeArgs Products::prepare_normalize(const DeviceRows& stream, const Norm& norm, DeviceRows& normalized) {
  if (stream.width % kSlabCols != 0) {
    fail("the CUDA back end needs a hidden size that is a multiple of {}, not {}", kSlabCols, stream.width);
  }
  const NormalizeArgs args{.stream = stream.floats(),
                           .width = stream.width,
                           .weight = values_of(norm.weight, stream.width),
                           .epsilon = norm.epsilon,
                           .normalized = normalized.activations(),
                           .scales = normalized.ready_scales()};
  runner_.will_write(normalized, stream.count, stream.width, {.ready = args.scales});
  return args;
}

float* Products::defer_scales(DeviceRows& normalized, int tokens, const Norm& norm) {
  runner_.will_write(normalized, tokens, normalized.width,
                     {nullptr, normalized.square_sums(), normalized.width / kNormGroup, norm.epsilon});
  return normalized.square_sums();
}

void Products::launch_normalize(const NormalizeArgs& args, int tokens) {
  const int threads = std::min(round_up(args.width / 4, 32), tokens <= gpu_.machine().sms ? 1024 : 256);
  gpu_.launch(normalize_kernel(), {tokens, 1, threads, args.width / kNormGroup * 4}, args,
              {"normalize", 12.0 * tokens * args.width});
}

void Products::launch_embed(const EmbedArgs& args, const PackedPanel& table, int tokens) {
  const Packing packing = table.shape.packing;
  const Grid grid{tokens, 1, 1024};
  if (!is_native(packing)) return gpu_.launch(embed_kernel(packing), grid, args, {"embed"});
  gpu_.launch(native_embed_kernel(), grid, NativeEmbedArgs{args, packing, table.block_scales, table.inputs}, {"embed"});
}

void Products::normalize(const DeviceRows& stream, const Norm& norm, DeviceRows& normalized) {
  launch_normalize(prepare_normalize(stream, norm, normalized), stream.count);
}

}  // namespace lockstep::cuda
