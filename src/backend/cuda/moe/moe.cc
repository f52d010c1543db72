#include "backend/cuda/moe/moe.h"

#include <algorithm>

#include "backend/cuda/moe/layer.h"

namespace lockstep::cuda {
namespace {

// The buffer that earlier layers use, if it is large enough.
std::shared_ptr<Buffer> shared_buffer(std::weak_ptr<Buffer>& latest, int64_t bytes,
                                      const std::function<Buffer(int64_t)>& allocate) {
  std::shared_ptr<Buffer> buffer = latest.lock();
  if (buffer == nullptr || buffer->bytes() < bytes) latest = buffer = std::make_shared<Buffer>(allocate(bytes));
  return buffer;
}

void check_input(const DeviceRows& in, const DeviceExperts& experts) {
  in.activations();
  if (in.width != experts.router.inputs) {
    fail("rows of {} values cannot meet experts of {} inputs", in.width, experts.router.inputs);
  }
}

}  // namespace

int64_t ExpertRunner::workspace_bytes(const ExpertsSource& source, int step_rows) {
  return plan_expert_workspace(source.shape, source.router.cols, step_rows).bytes +
         DeviceExperts::exchange_bytes(source) + DeviceExperts::passing_bytes(source);
}

std::unique_ptr<Experts> ExpertRunner::make(const ExpertsSource& source) {
  const auto zeroed = [this](int64_t bytes) { return gpu_.allocate(bytes); };
  auto experts = std::make_unique<DeviceExperts>(
      gpu_, packer_, source,
      ExpertBuffers{shared_buffer(exchange_, DeviceExperts::exchange_bytes(source), zeroed),
                    shared_buffer(passing_, DeviceExperts::passing_bytes(source), Buffer::on_device),
                    shared_buffer(stage_, DeviceExperts::stage_bytes(source), Buffer::pinned)});
  shapes_.emplace_back(source.shape, source.router.cols);
  return experts;
}

int64_t ExpertRunner::step_workspace_bytes(int step_rows) const {
  int64_t bytes = 0;
  for (const auto& [shape, hidden] : shapes_)
    bytes = std::max(bytes, plan_expert_workspace(shape, hidden, step_rows).bytes);
  return bytes;
}

void ExpertRunner::add_normalize(const DeviceRows& in, const Experts& experts, DeviceRows& residual, const Norm& norm,
                                 DeviceRows& normalized) {
  const auto& layer = static_cast<const DeviceExperts&>(experts);
  check_input(in, layer);
  if (in.width != residual.width || in.count != residual.count || &in == &normalized) {
    fail("experts cannot add {} rows of {} to {} rows of {}", in.count, in.width, residual.count, residual.width);
  }
  const NormalizeArgs ending = gemms_.prepare_normalize(residual, norm, normalized);
  if (in.count == 0) return;
  float* square_sums = in.count <= kGemvTokens ? gemms_.defer_scales(normalized, in.count, norm) : nullptr;
  ExpertLayer(gpu_, gemms_, layer, in, in, traffic_.as<ExpertTraffic>()).add_normalize(ending, square_sums);
}

void ExpertRunner::mix(const DeviceRows& in, const DeviceRows& routed_by, const Experts& experts, DeviceRows& branch) {
  const auto& layer = static_cast<const DeviceExperts&>(experts);
  check_input(in, layer);
  check_input(routed_by, layer);
  if (routed_by.count != in.count) fail("{} rows cannot route {} rows to experts", routed_by.count, in.count);
  float* out = branch.floats();
  runner_.will_write(branch, in.count, in.width);
  if (in.count > 0) ExpertLayer(gpu_, gemms_, layer, in, routed_by, traffic_.as<ExpertTraffic>()).mix(out);
}

ExpertTraffic ExpertRunner::traffic() {
  ExpertTraffic traffic;
  gpu_.copy(&traffic, traffic_.as(), sizeof(traffic));
  gpu_.synchronize();
  return traffic;
}

}  // namespace lockstep::cuda
