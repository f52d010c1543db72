#include "backend/cuda/expert_weights.h"

#include <algorithm>
#include <functional>

namespace lockstep::cuda {
namespace {

int slots_of(const ExpertsSource& source) {
  return source.resident > 0 ? std::min(source.resident, source.shape.experts) : source.shape.experts;
}

PackedExpert expert_at(const ExpertLayout& layout, uint8_t* address) {
  return {panel_at(layout.gate_up, address), panel_at(layout.down, address + layout.gate_up.bytes())};
}

PackedExpert pack_expert(Packer& packer, const ExpertSource& source, const ExpertLayout& layout, uint8_t* address) {
  const PackedExpert expert = expert_at(layout, address);
  packer.pack(gate_up_of(source), expert.gate_up);
  packer.pack({.parts = {source.down}}, expert.down);
  return expert;
}

}  // namespace

DeviceExperts::DeviceExperts(Gpu& gpu, Packer& packer, const ExpertsSource& source, std::shared_ptr<Buffer> passing)
    : shape(source.shape),
      router(gpu, packer, router_of(source)),
      slots_(slots_of(source)),
      passing_(std::move(passing)) {
  const ExpertLayout layout = plan_routed_experts(source);
  places_per_expert = static_cast<int>(layout.bytes() / kPlaceBytes);
  device_ = Buffer::on_device(slots_ * layout.bytes());
  uint8_t* packed = slots_ < shape.experts ? passing_->as() : device_.as();
  for (int index = 0; index < shape.experts; ++index) {
    pack_expert(packer, source.routed[index], layout, packed + index * layout.bytes());
  }
  if (slots_ < shape.experts) {
    host_ = Buffer::pinned(shape.experts * layout.bytes());
    gpu.copy(host_.as(), packed, host_.bytes());
    gpu.synchronize();
    cache_ = gpu.allocate(sizeof(ExpertCache));
  }
  routed = expert_at(layout, std::min(packed, device_.as(), std::less()));
  if (shape.shared_width > 0) {
    const ExpertLayout shared_layout = plan_expert(source.shared);
    shared_ = Buffer::on_device(shared_layout.bytes());
    shared = pack_expert(packer, source.shared, shared_layout, shared_.as());
  }
}

int64_t DeviceExperts::bytes_for(const ExpertsSource& source) {
  const int64_t shared_bytes = source.shape.shared_width > 0 ? plan_expert(source.shared).bytes() : 0;
  return allocated_bytes(slots_of(source) * plan_routed_experts(source).bytes()) + allocated_bytes(shared_bytes) +
         DeviceMatrix::bytes_for(router_of(source));
}

int64_t DeviceExperts::passing_bytes(const ExpertsSource& source) {
  return slots_of(source) < source.shape.experts ? source.shape.experts * plan_routed_experts(source).bytes() : 0;
}

int DeviceExperts::place_of(const Buffer& buffer) const {
  const uintptr_t distance =
      reinterpret_cast<uintptr_t>(buffer.as()) - reinterpret_cast<uintptr_t>(routed.gate_up.slabs);
  if (distance + buffer.bytes() >= int64_t{kPlaceLimit} * kPlaceBytes)
    fail("the driver put a layer's experts too far apart");
  return static_cast<int>(distance / kPlaceBytes);
}

RouteArgs DeviceExperts::route_args() const {
  if (!is_on_host()) return {.places_per_expert = places_per_expert};
  return {.places_per_expert = places_per_expert,
          .cache = cache_.as<ExpertCache>(),
          .slots = slots_,
          .first_slot_place = place_of(device_),
          .first_passing_place = place_of(*passing_)};
}

FetchArgs DeviceExperts::fetch_args() const {
  return {.host = host_.as(), .base = routed.gate_up.slabs, .places_per_expert = places_per_expert};
}

}  // namespace lockstep::cuda
