#include "backend/cuda/runtime/parking.h"

#include "backend/cuda/runtime/virtual_memory.h"
#include "base/error.h"
#include "base/host_limits.h"
#include "base/units.h"

namespace lockstep::cuda {
namespace {

void keep_those(Parking::Buffers& buffers, bool mapped) {
  std::erase_if(buffers, [&](const Buffer* buffer) {
    return buffer->virtual_memory() == nullptr || buffer->virtual_memory()->is_mapped() != mapped;
  });
}

}  // namespace

int64_t Parking::release(Buffers parked, Buffers dropped) {
  keep_those(parked, true);
  copy_out(parked);
  for (const Buffer* buffer : dropped) copies_.erase(buffer);
  keep_those(dropped, true);
  int64_t bytes = 0;
  for (const Buffers* buffers : {&parked, &dropped}) {
    for (const Buffer* buffer : *buffers) {
      buffer->virtual_memory()->unmap();
      bytes += buffer->virtual_memory()->bytes();
    }
  }
  return bytes;
}

// Each copy runs while the memory for the next is pinned.
void Parking::copy_out(const Buffers& buffers) {
  int64_t needed = 0;
  for (const Buffer* buffer : buffers) needed += copies_.contains(buffer) ? 0 : buffer->bytes();
  if (const int64_t available = available_host_bytes(); needed > available) {
    fail("parking the weights takes {} of host memory, and {} is free; sleep at level 2 to drop them instead",
         format_bytes(needed), format_bytes(available));
  }
  for (const Buffer* buffer : buffers) {
    if (!copies_.contains(buffer)) copies_.emplace(buffer, Buffer::pinned(buffer->bytes()));
    gpu_.copy(copies_.at(buffer).as(), buffer->as(), buffer->bytes());
  }
  gpu_.synchronize();
}

void Parking::restore(Buffers buffers) {
  keep_those(buffers, false);
  try {
    for (const Buffer* buffer : buffers) {
      buffer->virtual_memory()->map();
      if (const auto copy = copies_.find(buffer); copy != copies_.end()) {
        gpu_.copy(buffer->as(), copy->second.as(), buffer->bytes());
      } else {
        gpu_.clear(*buffer);
      }
    }
    gpu_.synchronize();
  } catch (const Error&) {
    // The trainer may still hold the memory, and must not lose the rest to a model that cannot run.
    for (const Buffer* buffer : buffers) buffer->virtual_memory()->unmap();
    throw;
  }
}

}  // namespace lockstep::cuda
