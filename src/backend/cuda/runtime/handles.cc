#include "backend/cuda/runtime/handles.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "backend/cuda/runtime/device.h"
#include "backend/cuda/runtime/virtual_memory.h"
#include "base/error.h"
#include "base/integers.h"
#include "base/parallel.h"
#include "base/units.h"

namespace lockstep::cuda {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

}  // namespace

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

int64_t allocated_bytes(int64_t bytes) { return bytes > kHugePage / 2 ? round_up(bytes, kHugePage) : bytes; }

Buffer::Buffer(void* memory, int64_t bytes, cudaError_t (*release)(void*))
    : memory_(memory, {release, current_device()}), bytes_(bytes) {}

void Buffer::Free::operator()(void* memory) const {
  const DeviceScope scope(device);
  release(memory);
}

Buffer Buffer::on_device(int64_t bytes) {
  void* memory = nullptr;
  if (bytes > 0) check(cudaMalloc(&memory, bytes), "allocating " + format_bytes(bytes));
  return {memory, bytes, cudaFree};
}

Buffer Buffer::releasable(int64_t bytes, cudaStream_t stream, std::shared_ptr<AddressRange> range) {
  if (bytes == 0 || !VirtualMemory::is_supported()) return on_device(bytes);
  auto memory = std::make_shared<VirtualMemory>(bytes, stream, std::move(range));
  memory->map();
  Buffer buffer(memory->address(), bytes, [](void* /*address*/) { return cudaSuccess; });
  buffer.virtual_memory_ = std::move(memory);
  return buffer;
}

// Under WSL2, kernels cannot reach registered memory at its host address.
Buffer Buffer::pinned(int64_t bytes) {
  if (bytes == 0) return {};
  int can_register = 0;
  check(cudaDeviceGetAttribute(&can_register, cudaDevAttrCanUseHostPointerForRegisteredMem, current_device()),
        "describing itself");
  if (can_register != 0 && bytes > kHugePage) return registered(bytes);
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), "pinning " + format_bytes(bytes) + " of host memory");
  std::memset(memory, 0, bytes);
  return {memory, bytes, cudaFreeHost};
}

// Several threads faulting in huge pages are far quicker than cudaHostAlloc.
Buffer Buffer::registered(int64_t bytes) {
  const int64_t pages = ceil_div(bytes, kHugePage);
  auto* memory = static_cast<uint8_t*>(std::aligned_alloc(kHugePage, pages * kHugePage));
  if (memory == nullptr) fail("the host has no {} of memory to pin for the GPU", format_bytes(bytes));
  Buffer buffer(memory, bytes, [](void* pinned) {
    const cudaError_t status = cudaHostUnregister(pinned);
    std::free(pinned);
    return status;
  });
  madvise(memory, pages * kHugePage, MADV_HUGEPAGE);
  parallel_for(pages, [&](int64_t page) { std::memset(memory + page * kHugePage, 0, kHugePage); });
  check(cudaHostRegister(memory, pages * kHugePage, cudaHostRegisterMapped),
        "pinning " + format_bytes(bytes) + " of host memory");
  return buffer;
}

}  // namespace lockstep::cuda
