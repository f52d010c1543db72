#pragma once

#include <deque>
#include <span>

#include "backend/cuda/runtime/gpu.h"

namespace lockstep::cuda {

// Copies to pinned memory that do not hold up the steps behind them. The GPU's stream only moves the bytes into a ring
// on the device, and a second stream drains that ring over the bus. The first waits when the ring is full.
class HostCopies {
 public:
  // The keys and values that a long step of a 9B model displaces, or two of its checkpoints.
  static constexpr int64_t kRingBytes = int64_t{128} << 20;

  explicit HostCopies(Gpu& gpu);
  HostCopies(const HostCopies&) = delete;
  HostCopies& operator=(const HostCopies&) = delete;
  ~HostCopies();

  // `from` is read in the order of the GPU's stream.
  void start(std::span<uint8_t> to, const uint8_t* from);
  // Makes the GPU's stream wait for the copies into this memory.
  void await(std::span<const uint8_t> memory) const;

 private:
  struct Piece {
    int64_t position;  // the bytes that passed through the ring before it
    const uint8_t* to;
    Event arrived;
  };

  void await(const Piece& piece) const;

  Gpu& gpu_;
  Buffer ring_;
  Stream drain_ = make_stream();
  Event staged_ = make_event();
  std::deque<Piece> pieces_;  // oldest first; the GPU's stream has waited for all earlier ones
  int64_t position_ = 0;
};

}  // namespace lockstep::cuda
