#include "backend/cuda/runtime.h"

#include "base/error.h"
#include "base/units.h"

namespace lockstep::cuda {

void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail("the GPU failed while {}: {}", doing, cudaGetErrorString(status));
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  return Stream(stream);
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "making an event");
  return Event(event);
}

int64_t allocated_bytes(int64_t bytes) {
  constexpr int64_t kUnit = int64_t{2} << 20;
  return bytes > kUnit / 2 ? (bytes + kUnit - 1) / kUnit * kUnit : bytes;
}

Buffer Buffer::on_device(int64_t bytes) {
  void* memory = nullptr;
  if (bytes > 0) check(cudaMalloc(&memory, bytes), "allocating " + format_bytes(bytes));
  return {Memory(memory, cudaFree), bytes};
}

Buffer Buffer::pinned(int64_t bytes) {
  void* memory = nullptr;
  if (bytes > 0) check(cudaMallocHost(&memory, bytes), "pinning " + format_bytes(bytes) + " of host memory");
  return {Memory(memory, cudaFreeHost), bytes};
}

}  // namespace lockstep::cuda
