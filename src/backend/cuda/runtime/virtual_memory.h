#pragma once

#include <cuda.h>

#include <cstdint>

#include "backend/cuda/runtime/handles.h"

namespace lockstep::cuda {

// Addresses on the current device that stay reserved while the memory behind them is given back and taken again.
class VirtualMemory {
 public:
  static bool is_supported();

  // Only work on `stream` may use the memory.
  VirtualMemory(int64_t bytes, cudaStream_t stream);
  VirtualMemory(const VirtualMemory&) = delete;
  VirtualMemory& operator=(const VirtualMemory&) = delete;
  ~VirtualMemory();

  void* address() const { return reinterpret_cast<void*>(address_); }  // NOLINT(performance-no-int-to-ptr)
  int64_t bytes() const { return bytes_; }
  bool is_mapped() const { return is_mapped_; }
  // Its values are then undefined.
  void map();
  // Waits for the stream first.
  void unmap();

 private:
  int device_;
  cudaStream_t stream_;
  int64_t bytes_ = 0;
  CUdeviceptr address_ = 0;
  bool is_mapped_ = false;
};

}  // namespace lockstep::cuda
