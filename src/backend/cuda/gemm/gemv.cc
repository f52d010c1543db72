#include "backend/cuda/gemm/gemv.h"

#include <algorithm>
#include <utility>

#include "backend/cuda/gemm/gemv_arguments.h"
#include "backend/cuda/gemm/tensor_maps.h"

namespace lockstep::cuda {
namespace {

GemvMatrix matrix_of(const GemvTask& task, const GemvPlan& plan, bool streams_inputs, const GpuFeatures& features) {
  GemvMatrix matrix{task, task.in, task.in_stride, task.in_columns, plan};
  matrix.weight_tiles = task.weight_tiles;
  if (!features.has(kTma)) return matrix;
  matrix.weights = weights_map(task.weight_tiles, task.shape, plan);
  if (streams_inputs && !plan.is_native())
    matrix.inputs = inputs_map(task.in, task.in_stride, task.tokens, task.shape, plan);
  return matrix;
}

// With several tokens, polling for so much data gains nothing over the grid barrier.
bool hands_over(const GemvMatrix& from, const GemvMatrix& to) {
  if (to.tokens > 1 || 2 * to.in_columns > kHandedBytes) return false;
  return from.out == to.in && from.outputs == to.in_columns && from.epilogue != Epilogue::kFloat;
}

// Says how each input reaches the kernel for few tokens.
void connect_inputs(GemvArgs& args, int blocks) {
  GemvMatrix* fetching = nullptr;
  for (int index = 0; index < args.matrix_count; ++index) {
    GemvMatrix& matrix = args.matrices[index];
    if (index == 0 || matrix.grid_barrier > 0) fetching = &matrix;
    fetching->fetching_blocks = std::min(fetching->fetching_blocks + matrix.plan.items, blocks);
    if (matrix.grid_barrier == 0 || !hands_over(args.matrices[index - 1], matrix)) continue;
    matrix.handed_in = args.matrices[index - 1].handed_out = reinterpret_cast<Bf16*>(args.handed + args.handed_units);
    args.handed_units += matrix.in_columns / 8;
    args.last_handed_in = index;
  }
}

}  // namespace

FusedGemv::FusedGemv(Gpu& gpu)
    : gpu_(gpu),
      traded_sums_(gpu.allocate(int64_t{kMaxGemvMatrices} * gpu.resident_blocks() * kTradeBytes)),
      handed_(gpu.allocate(int64_t{kMaxGemvMatrices} * kHandedBytes)) {}

void FusedGemv::add(GemvTask task, Label label) {
  if (!gpu_.is_holding(this) || tasks_.size() == kMaxGemvMatrices || tasks_[0].tokens != task.tokens) {
    gpu_.hold(this, [this] { launch(); });
    tasks_.clear();
  }
  task.stamp = gpu_.next_stamp(std::move(label));
  tasks_.push_back(task);
}

void FusedGemv::launch() {
  const int tokens = tasks_[0].tokens;
  const int blocks = gpu_.resident_blocks();
  std::vector<GemmShape> shapes;
  shapes.reserve(tasks_.size());
  for (const GemvTask& task : tasks_) shapes.push_back(task.shape);
  const FusedGemvPlan plan = plan_fused_gemv(shapes, tokens, blocks, gpu_.features());
  GemvArgs args{.counter = gpu_.counters(),
                .memory = plan.memory,
                .matrix_count = static_cast<int>(tasks_.size()),
                .handed = handed_.as<uint4>()};
  const bool has_codebooks = std::ranges::any_of(
      shapes, [](const GemmShape& shape) { return !includes(kWithoutCodebooks, only(shape.packing)); });
  Kernel<GemvArgs> kernel = tokens > kTokenTile ? wide_gemv_kernel(has_codebooks) : gemv_kernel(has_codebooks);
  for (int index = 0; index < args.matrix_count; ++index) {
    GemvMatrix& matrix = args.matrices[index] =
        matrix_of(tasks_[index], plan.matrices[index], !plan.keeps_inputs, gpu_.features());
    if (matrix.plan.is_native()) kernel = fp8_gemv_kernel(has_codebooks);
    matrix.traded_sums = traded_sums_.as<uint4>() + index * blocks * (kTradeBytes / sizeof(uint4));
    if (index == 0) continue;
    const GemvMatrix& previous = args.matrices[index - 1];
    if (tasks_[index].is_dependent || matrix.in != previous.in) {
      matrix.grid_barrier = ++args.grid_barriers;
    } else {
      matrix.first_block = (previous.first_block + previous.plan.items) % blocks;
    }
  }
  if (plan.keeps_inputs) {
    connect_inputs(args, blocks);
    kernel = few_token_gemv_kernel(tokens, has_codebooks);
  }
  // More than half of an SM, so that two blocks never share one while another stands idle.
  const int claimed_bytes = std::max(args.memory.shared_bytes, gpu_.card_shared_bytes() / 2 + 1);
  gpu_.launch_stamped(kernel, {blocks, 1, gemv_threads(gpu_.features()), claimed_bytes}, args);
}

}  // namespace lockstep::cuda
