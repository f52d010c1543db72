#include "backend/cuda/expert_runner.h"

#include <algorithm>

#include "backend/cuda/expert_layer.h"

namespace lockstep::cuda {

int64_t ExpertRunner::workspace_bytes(const ExpertsSource& source, int step_rows) {
  return plan_expert_scratch(source.shape, source.router.cols, step_rows).bytes + DeviceExperts::passing_bytes(source);
}

std::unique_ptr<Experts> ExpertRunner::make(const ExpertsSource& source) {
  std::shared_ptr<Buffer> passing = passing_.lock();
  if (const int64_t bytes = DeviceExperts::passing_bytes(source); passing == nullptr || passing->bytes() < bytes) {
    passing = std::make_shared<Buffer>(Buffer::on_device(bytes));
    passing_ = passing;
  }
  auto experts = std::make_unique<DeviceExperts>(gpu_, packer_, source, std::move(passing));
  shapes_.emplace_back(source.shape, source.router.cols);
  return experts;
}

int64_t ExpertRunner::spill_bytes(int step_rows) const {
  int64_t bytes = 0;
  for (const auto& [shape, hidden] : shapes_)
    bytes = std::max(bytes, plan_expert_scratch(shape, hidden, step_rows).bytes);
  return bytes;
}

void ExpertRunner::add_normalize(const DeviceRows& in, const Experts& experts, DeviceRows& stream, const Norm& norm,
                                 DeviceRows& normalized) {
  ExpertLayer(gpu_, products_, static_cast<const DeviceExperts&>(experts), in, traffic_.as<ExpertTraffic>())
      .add_normalize(stream, norm, normalized);
}

void ExpertRunner::mix(const DeviceRows&, const DeviceRows&, const Experts&, DeviceRows&) {
  fail("the CUDA back end does not run experts as a branch");
}

ExpertTraffic ExpertRunner::traffic() {
  ExpertTraffic traffic;
  gpu_.copy(&traffic, traffic_.as(), sizeof(traffic));
  gpu_.synchronize();
  return traffic;
}

}  // namespace lockstep::cuda
