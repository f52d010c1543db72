#include "backend/cuda/runtime/host_copies.h"

#include <algorithm>
#include <functional>

namespace lockstep::cuda {
namespace {

// An entry that is larger than the ring passes through it in pieces.
constexpr int64_t kMostPieceBytes = HostCopies::kRingBytes / 4;
constexpr const char* kCopying = "copying to the host";

}  // namespace

HostCopies::HostCopies(Gpu& gpu) : gpu_(gpu), ring_(Buffer::on_device(kRingBytes)) {}

HostCopies::~HostCopies() {
  const DeviceScope scope(gpu_.device());
  cudaStreamSynchronize(drain_.get());
}

void HostCopies::start(std::span<uint8_t> to, const uint8_t* from) {
  for (int64_t done = 0; done < std::ssize(to);) {
    const int64_t offset = position_ % kRingBytes;
    const int64_t bytes = std::min({std::ssize(to) - done, kRingBytes - offset, kMostPieceBytes});
    for (; !pieces_.empty() && pieces_.front().position + kRingBytes < position_ + bytes; pieces_.pop_front()) {
      await(pieces_.front());
    }
    gpu_.copy(ring_.as() + offset, from + done, bytes);
    // This also puts the piece behind any earlier read of its target.
    check(cudaEventRecord(staged_.get(), gpu_.stream()), kCopying);
    check(cudaStreamWaitEvent(drain_.get(), staged_.get()), kCopying);
    check(cudaMemcpyAsync(&to[done], ring_.as() + offset, bytes, cudaMemcpyDefault, drain_.get()), kCopying);
    pieces_.push_back({position_, &to[done], make_event()});
    check(cudaEventRecord(pieces_.back().arrived.get(), drain_.get()), kCopying);
    position_ += bytes;
    done += bytes;
  }
}

void HostCopies::await(std::span<const uint8_t> memory) const {
  const auto last = std::find_if(pieces_.rbegin(), pieces_.rend(), [&](const Piece& piece) {
    return std::greater_equal()(piece.to, memory.data()) && std::less()(piece.to, memory.data() + memory.size());
  });
  if (last != pieces_.rend()) await(*last);
}

void HostCopies::await(const Piece& piece) const {
  check(cudaStreamWaitEvent(gpu_.stream(), piece.arrived.get()), kCopying);
}

}  // namespace lockstep::cuda
