#include "backend/cuda/runtime.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "base/integers.h"
#include "base/parallel.h"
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

// Several threads faulting in huge pages are far quicker than cudaMallocHost.
Buffer Buffer::pinned(int64_t bytes) {
  if (bytes == 0) return {};
  constexpr int64_t kHugePage = int64_t{2} << 20;
  const int64_t pages = ceil_div(bytes, kHugePage);
  auto* memory = static_cast<uint8_t*>(std::aligned_alloc(kHugePage, pages * kHugePage));
  if (memory == nullptr) fail("the host has no {} of memory to pin for the GPU", format_bytes(bytes));
  Memory owner(memory, [](void* pinned) {
    const cudaError_t status = cudaHostUnregister(pinned);
    std::free(pinned);
    return status;
  });
  madvise(memory, pages * kHugePage, MADV_HUGEPAGE);
  parallel_for(
      pages, [&](int64_t page) { std::memset(memory + page * kHugePage, 0, kHugePage); },
      static_cast<int>(std::min<int64_t>(pages, available_cores())));
  check(cudaHostRegister(memory, pages * kHugePage, cudaHostRegisterMapped),
        "pinning " + format_bytes(bytes) + " of host memory");
  return {std::move(owner), bytes};
}

}  // namespace lockstep::cuda
