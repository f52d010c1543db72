#include "backend/cuda/moe/weights.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "backend/common/validation.h"
#include "backend/cuda/moe/decode_plan.h"
#include "backend/cuda/runtime/virtual_memory.h"

namespace lockstep::cuda {
namespace {

int slots_of(const ExpertsSource& source) {
  return source.resident > 0 ? std::min(source.resident, source.shape.experts) : source.shape.experts;
}

PackedExpert expert_at(const ExpertLayout& layout, uint8_t* address) {
  return {submatrix_at(layout.gate_up, address), submatrix_at(layout.down, address + layout.gate_up.bytes())};
}

void pack_expert(Packer& packer, const ExpertSource& source, const PackedExpert& expert) {
  packer.pack(gate_up_of(source, expert.gate_up.gating), expert.gate_up);
  packer.pack({.parts = {source.down}, .bias = source.down_bias}, expert.down);
}

int64_t passing_bytes(const ExpertsSource& source, const ExpertLayout& layout) {
  return slots_of(source) < source.shape.experts ? source.shape.experts * layout.bytes() : 0;
}

int64_t stage_bytes(const ExpertsSource& source, const ExpertLayout& layout) {
  if (!source.from_disk || slots_of(source) == source.shape.experts) return 0;
  return ExpertFile::stage_bytes(source.shape.experts, layout.bytes());
}

std::shared_ptr<Buffer> shared_buffer(std::weak_ptr<Buffer>& latest, int64_t bytes,
                                      const std::function<Buffer(int64_t)>& allocate) {
  std::shared_ptr<Buffer> buffer = latest.lock();
  if (buffer == nullptr || buffer->bytes() < bytes) latest = buffer = std::make_shared<Buffer>(allocate(bytes));
  return buffer;
}

// A place must reach both buffers in which an expert can lie, so the slots share the passing buffer's addresses.
Buffer make_passing_buffer(Gpu& gpu, int64_t bytes) {
  constexpr int64_t kRangeBytes = int64_t{kPlaceLimit} * kPlaceBytes / 4 * 3;
  if (bytes == 0 || !VirtualMemory::is_supported()) return Buffer::on_device(bytes);
  return Buffer::releasable(bytes, gpu.stream(), std::make_shared<AddressRange>(kRangeBytes));
}

Buffer make_slots(Gpu& gpu, int64_t bytes, const Buffer& passing) {
  const VirtualMemory* memory = passing.virtual_memory();
  return memory == nullptr ? Buffer::on_device(bytes) : Buffer::releasable(bytes, gpu.stream(), memory->range());
}

}  // namespace

DeviceExperts::DeviceExperts(Gpu& gpu, Packer& packer, const ExpertsSource& source,
                             ExpertBuffers<std::weak_ptr>& latest)
    : shape(source.shape), router(gpu, packer, router_of(source)), slots_(slots_of(source)), layout_(source) {
  validate_weights(source);
  check_shape(source, gpu.resident_blocks(), input_rule(gpu));
  const ExpertLayout layout = plan_routed_experts(source, input_rule(gpu));
  const auto passing = [&](int64_t bytes) { return make_passing_buffer(gpu, bytes); };
  buffers_ = {shared_buffer(latest.exchange, exchange_bytes(shape), [&](int64_t bytes) { return gpu.allocate(bytes); }),
              shared_buffer(latest.passing, passing_bytes(source, layout), passing),
              shared_buffer(latest.stage, stage_bytes(source, layout), Buffer::pinned)};
  places_per_expert = static_cast<int>(layout.bytes() / kPlaceBytes);
  device_ =
      is_cached() ? make_slots(gpu, slots_ * layout.bytes(), *buffers_.passing) : gpu.reserve(slots_ * layout.bytes());
  bias_ = Buffer::on_device(shape.scoring == Scoring::kSigmoid ? int64_t{4} * shape.experts : 0);
  // Places are not negative, so place 0 is the lower of the two buffers in which an expert can lie.
  routed = expert_at(layout, is_cached() ? std::min(buffers_.passing->as(), device_.as(), std::less()) : device_.as());
  if (is_cached()) cache_ = Buffer::on_device(sizeof(ExpertCache));
  if (is_cached() && source.from_disk) file.emplace(gpu, shape.experts, layout.bytes(), buffers_.stage);
  if (is_cached() && !source.from_disk) host_ = Buffer::pinned(shape.experts * layout.bytes());
  if (shape.shared_width > 0) {
    const ExpertLayout shared_layout = plan_shared_expert(source, input_rule(gpu));
    shared_ = gpu.reserve(shared_layout.bytes());
    shared = expert_at(shared_layout, shared_.as());
  }
  fill(gpu, packer, source);
}

void DeviceExperts::refill(Gpu& gpu, Packer& packer, const ExpertsSource& source) {
  validate_refill(layout_, source);
  fill(gpu, packer, source);
  router.refill(packer, router_of(source));
}

// Offloaded experts are packed in the passing buffer and then copied out. The GPU's slots are emptied, so that no older
// copy is read. The file is written before anything else changes, because it alone can fail, on a full disk.
void DeviceExperts::fill(Gpu& gpu, Packer& packer, const ExpertsSource& source) {
  const ExpertLayout layout{routed.gate_up, routed.down};
  uint8_t* packed = is_cached() ? buffers_.passing->as() : device_.as();
  if (is_cached() && std::ranges::count(matrices_of(source), Residence::kKept, &MatrixView::residence) > 0) {
    if (file) file->read_all(packed);
    gpu.copy(packed, host_.as(), host_.bytes());
  }
  for (int index = 0; index < shape.experts; ++index) {
    pack_expert(packer, source.routed[index], expert_at(layout, packed + index * layout.bytes()));
  }
  if (file) file->write(packed);
  gpu.copy(host_.as(), packed, host_.bytes());
  gpu.clear(cache_);
  gpu.copy(bias_.as(), centred_bias(source).data(), bias_.bytes());
  if (shared) pack_expert(packer, source.shared, *shared);
  if (is_cached()) gpu.synchronize();
}

int64_t DeviceExperts::bytes_for(const ExpertsSource& source, const InputRule& rule) {
  return allocated_bytes(slots_of(source) * plan_routed_experts(source, rule).bytes()) +
         allocated_bytes(plan_shared_expert(source, rule).bytes()) + DeviceMatrix::bytes_for(router_of(source));
}

int64_t DeviceExperts::workspace_bytes(const ExpertsSource& source, const InputRule& rule, int step_rows) {
  return plan_expert_workspace(source.shape, source.router.cols, step_rows).bytes + exchange_bytes(source.shape) +
         passing_bytes(source, plan_routed_experts(source, rule));
}

int DeviceExperts::place_of(const Buffer& buffer) const {
  const uintptr_t distance =
      reinterpret_cast<uintptr_t>(buffer.as()) - reinterpret_cast<uintptr_t>(routed.gate_up.weight_tiles);
  if (distance + buffer.bytes() >= int64_t{kPlaceLimit} * kPlaceBytes)
    fail("the driver put a layer's experts too far apart");
  return static_cast<int>(distance / kPlaceBytes);
}

RouteArgs DeviceExperts::route_args() const {
  if (!is_cached()) return {.routing = routing(), .places_per_expert = places_per_expert};
  return {.routing = routing(),
          .places_per_expert = places_per_expert,
          .cache = cache_.as<ExpertCache>(),
          .wanted = file ? file->wanted() : nullptr,
          .slots = slots_,
          .first_slot_place = place_of(device_),
          .first_passing_place = place_of(*buffers_.passing)};
}

FetchArgs DeviceExperts::fetch_args() const {
  return {.host = host_.as(), .base = routed.gate_up.weight_tiles, .places_per_expert = places_per_expert};
}

}  // namespace lockstep::cuda
