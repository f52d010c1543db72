#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "formats/matrix_view.h"

namespace lockstep {

struct ValueScan {
  uint64_t hash = 0;  // the sum of hash_term() over the bytes that a file would hold
  bool is_finite = true;
};

// A back end on a GPU also implements this, to read tensors that another library in the process holds on a GPU.
class DeviceTensors {
 public:
  virtual ~DeviceTensors() = default;

  virtual int gpu() const = 0;
  // Waits for the work on that GPU's default stream, behind which DLPack puts whatever writes a tensor.
  virtual void await_default_stream(int gpu) = 0;
  // From any GPU.
  virtual void download(const uint8_t* from, std::span<uint8_t> to) = 0;
  // For matrices that reside on this back end's GPU.
  virtual std::vector<ValueScan> scan(std::span<const MatrixView> matrices) = 0;
  // Waits until refills have read their sources.
  virtual void finish_refills() = 0;
};

}  // namespace lockstep
