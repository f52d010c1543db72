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
  packer.pack(gate_up_of(source, layout.gate_up.gating), expert.gate_up);
  packer.pack({.parts = {source.down}}, expert.down);
  return expert;
}

}  // namespace

DeviceExperts::DeviceExperts(Gpu& gpu, Packer& packer, const ExpertsSource& source, const ExpertTransit& transit)
    : shape(source.shape),
      router(gpu, packer, router_of(source)),
      slots_(slots_of(source)),
      passing_(transit.passing),
      bias_(gpu.upload<float>(centred_bias(source))) {
  const ExpertLayout layout = plan_routed_experts(source);
  places_per_expert = static_cast<int>(layout.bytes() / kPlaceBytes);
  device_ = Buffer::on_device(slots_ * layout.bytes());
  uint8_t* packed = is_cached() ? passing_->as() : device_.as();
  for (int index = 0; index < shape.experts; ++index) {
    pack_expert(packer, source.routed[index], layout, packed + index * layout.bytes());
  }
  if (is_cached()) cache_ = gpu.allocate(sizeof(ExpertCache));
  if (is_cached() && source.from_disk) {
    file.emplace(gpu, packed, shape.experts, layout.bytes(), transit.stage);
  } else if (is_cached()) {
    host_ = Buffer::pinned(shape.experts * layout.bytes());
    gpu.copy(host_.as(), packed, host_.bytes());
    gpu.synchronize();
  }
  routed = expert_at(layout, std::min(packed, device_.as(), std::less()));
  if (shape.shared_width > 0) {
    const ExpertLayout shared_layout = plan_expert(source.shared, shape.gating);
    shared_ = Buffer::on_device(shared_layout.bytes());
    shared = pack_expert(packer, source.shared, shared_layout, shared_.as());
  }
}

int64_t DeviceExperts::bytes_for(const ExpertsSource& source) {
  const int64_t shared_bytes =
      source.shape.shared_width > 0 ? plan_expert(source.shared, source.shape.gating).bytes() : 0;
  return allocated_bytes(slots_of(source) * plan_routed_experts(source).bytes()) + allocated_bytes(shared_bytes) +
         DeviceMatrix::bytes_for(router_of(source));
}

int64_t DeviceExperts::passing_bytes(const ExpertsSource& source) {
  return slots_of(source) < source.shape.experts ? source.shape.experts * plan_routed_experts(source).bytes() : 0;
}

int64_t DeviceExperts::stage_bytes(const ExpertsSource& source) {
  if (!source.from_disk || slots_of(source) == source.shape.experts) return 0;
  return ExpertFile::stage_bytes(source.shape.experts, plan_routed_experts(source).bytes());
}

int DeviceExperts::place_of(const Buffer& buffer) const {
  const uintptr_t distance =
      reinterpret_cast<uintptr_t>(buffer.as()) - reinterpret_cast<uintptr_t>(routed.gate_up.slabs);
  if (distance + buffer.bytes() >= int64_t{kPlaceLimit} * kPlaceBytes)
    fail("the driver put a layer's experts too far apart");
  return static_cast<int>(distance / kPlaceBytes);
}

RouterLogits DeviceExperts::router_logits(const float* values, int stride) const {
  return {values, stride, shape, bias_.as<float>()};
}

RouteArgs DeviceExperts::route_args() const {
  if (!is_cached()) return {.places_per_expert = places_per_expert};
  return {.places_per_expert = places_per_expert,
          .cache = cache_.as<ExpertCache>(),
          .wanted = file ? file->wanted() : nullptr,
          .slots = slots_,
          .first_slot_place = place_of(device_),
          .first_passing_place = place_of(*passing_)};
}

FetchArgs DeviceExperts::fetch_args() const {
  return {.host = host_.as(), .base = routed.gate_up.slabs, .places_per_expert = places_per_expert};
}

}  // namespace lockstep::cuda
