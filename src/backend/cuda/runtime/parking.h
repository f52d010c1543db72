#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "backend/cuda/runtime/gpu.h"

namespace lockstep::cuda {

// Gives the memory of buffers back to the driver, and holds their values on the host meanwhile. Buffers that are not
// virtual memory are passed over. A failure changes nothing.
class Parking {
 public:
  using Buffers = std::vector<const Buffer*>;

  explicit Parking(Gpu& gpu) : gpu_(gpu) {}

  // Returns the bytes that were given back.
  int64_t release(Buffers parked, Buffers dropped);
  // Dropped buffers come back zeroed.
  void restore(Buffers buffers);

 private:
  void copy_out(const Buffers& buffers);

  Gpu& gpu_;
  // Pinning takes longer than copying, so these stay for the next time, until their buffers are dropped.
  std::map<const Buffer*, Buffer> copies_;
};

}  // namespace lockstep::cuda
