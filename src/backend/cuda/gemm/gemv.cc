#include "backend/cuda/gemm/gemv.h"

#include <utility>

#include "backend/cuda/gemm/gemv_arguments.h"
#include "backend/cuda/gemm/tensor_maps.h"

namespace lockstep::cuda {
namespace {

GemvMatrix matrix_of(const GemvTask& task, const GemvPlan& plan) {
  GemvMatrix matrix{task, task.in, task.in_stride, task.in_columns, plan};
  matrix.weights = weights_map(task.weight_tiles, task.shape, plan);
  if (!plan.is_native()) matrix.inputs = inputs_map(task.in, task.in_stride, task.tokens, task.shape, plan);
  return matrix;
}

}  // namespace

FusedGemv::FusedGemv(Gpu& gpu)
    : gpu_(gpu), traded_sums_(gpu.allocate(int64_t{kMaxGemvMatrices} * gpu.resident_blocks() * kTradeBytes)) {}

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
  GemvArgs args{.counter = gpu_.counters(), .memory = plan.memory, .matrix_count = static_cast<int>(tasks_.size())};
  Kernel<GemvArgs> kernel = tokens > kTokenTile ? wide_gemv_kernel() : gemv_kernel();
  for (int index = 0; index < args.matrix_count; ++index) {
    GemvMatrix& matrix = args.matrices[index] = matrix_of(tasks_[index], plan.matrices[index]);
    if (matrix.plan.is_native()) kernel = fp8_gemv_kernel();
    matrix.traded_sums = traded_sums_.as<uint4>() + index * blocks * (kTradeBytes / sizeof(uint4));
    if (index == 0) continue;
    const GemvMatrix& previous = args.matrices[index - 1];
    if (tasks_[index].is_dependent) {
      matrix.grid_barrier = ++args.grid_barriers;
    } else {
      matrix.first_block = (previous.first_block + previous.plan.items) % blocks;
    }
  }
  gpu_.launch_stamped(kernel, {blocks, 1, kGemvThreads, args.memory.shared_bytes}, args);
}

}  // namespace lockstep::cuda
