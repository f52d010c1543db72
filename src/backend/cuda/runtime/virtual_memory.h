#pragma once

#include <cuda.h>

#include <cstdint>
#include <memory>

#include "backend/cuda/runtime/handles.h"

namespace lockstep::cuda {

// Reserved addresses on the current device, handed out in order. The driver may put two ranges terabytes apart.
class AddressRange {
 public:
  explicit AddressRange(int64_t bytes);
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;
  ~AddressRange();

  CUdeviceptr take(int64_t bytes);

 private:
  int device_;
  int64_t bytes_;
  int64_t taken_ = 0;
  CUdeviceptr first_ = 0;
};

// Addresses on the current device that stay reserved while the memory behind them is given back and taken again.
class VirtualMemory {
 public:
  static bool is_supported();

  // Only work on `stream` may use the memory. Without a range, it reserves one of its own.
  VirtualMemory(int64_t bytes, cudaStream_t stream, std::shared_ptr<AddressRange> range);
  VirtualMemory(const VirtualMemory&) = delete;
  VirtualMemory& operator=(const VirtualMemory&) = delete;
  ~VirtualMemory();

  void* address() const { return reinterpret_cast<void*>(address_); }  // NOLINT(performance-no-int-to-ptr)
  int64_t bytes() const { return bytes_; }
  const std::shared_ptr<AddressRange>& range() const { return range_; }
  bool is_mapped() const { return is_mapped_; }
  // Its values are then undefined.
  void map();
  // Waits for the stream first.
  void unmap();

 private:
  int device_;
  cudaStream_t stream_;
  int64_t bytes_;
  std::shared_ptr<AddressRange> range_;
  CUdeviceptr address_;
  bool is_mapped_ = false;
};

}  // namespace lockstep::cuda
