#include "backend/cuda/runtime/parking.h"

#include <algorithm>
#include <utility>

#include "backend/cuda/runtime/virtual_memory.h"
#include "base/error.h"
#include "base/host_limits.h"
#include "base/parallel.h"
#include "base/units.h"

namespace lockstep::cuda {
namespace {

constexpr int kBuffersAtOnce = 8;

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

// Faulting pages in, pinning them and copying overlap when several buffers are under way.
void Parking::copy_out(const Buffers& buffers) {
  int64_t needed = 0;
  for (const Buffer* buffer : buffers) needed += copies_.contains(buffer) ? 0 : buffer->bytes();
  if (const int64_t available = available_host_bytes(); needed > available) {
    fail("parking the weights takes {} of host memory, and {} is free; sleep at level 2 to drop them instead",
         format_bytes(needed), format_bytes(available));
  }
  std::vector<Buffer> fresh(buffers.size());
  const auto park = [&](int64_t index) {
    const DeviceScope scope(gpu_.device());
    const Buffer& buffer = *buffers[index];
    const auto held = copies_.find(&buffer);
    if (held == copies_.end()) fresh[index] = Buffer::pinned(buffer.bytes());
    gpu_.copy((held == copies_.end() ? fresh[index] : held->second).as(), buffer.as(), buffer.bytes());
  };
  try {
    parallel_for(std::ssize(buffers), park, std::min(kBuffersAtOnce, available_cores()));
  } catch (const Error&) {
    gpu_.synchronize();  // before the memory that it writes is freed
    throw;
  }
  for (size_t index = 0; index < buffers.size(); ++index) copies_.try_emplace(buffers[index], std::move(fresh[index]));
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
