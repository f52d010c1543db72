// Owners of the CUDA runtime's objects.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <string_view>
#include <type_traits>

namespace lockstep::cuda {

// `doing` completes "the GPU failed while ...".
void check(cudaError_t status, std::string_view doing);

// Looked up at run time, so that the program starts where there is no driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), "finding its driver");
  return reinterpret_cast<Function*>(function);
}

template <auto kRelease>
struct Release {
  void operator()(auto* handle) const { kRelease(handle); }
};

template <class Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release<kRelease>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

Stream make_stream();
Event make_event();

// What a buffer on the device really takes.
int64_t allocated_bytes(int64_t bytes);

class AddressRange;
class VirtualMemory;

// Memory that kernels can address: on the current device, or pinned on the host.
class Buffer {
 public:
  Buffer() = default;
  static Buffer on_device(int64_t bytes);
  // On the device too, and where the driver allows it as virtual memory, for work on `stream` alone.
  static Buffer releasable(int64_t bytes, cudaStream_t stream, std::shared_ptr<AddressRange> range = nullptr);
  static Buffer pinned(int64_t bytes);  // zeroed; its owner sees to it that the GPU is done with it

  template <class T = uint8_t>
  T* as() const {
    return static_cast<T*>(memory_.get());
  }
  int64_t bytes() const { return bytes_; }
  VirtualMemory* virtual_memory() const { return virtual_memory_.get(); }  // null for any other kind

 private:
  struct Free {
    void operator()(void* memory) const;
    cudaError_t (*release)(void*);
    int device;
  };
  Buffer(void* memory, int64_t bytes, cudaError_t (*release)(void*));
  static Buffer registered(int64_t bytes);

  std::unique_ptr<void, Free> memory_{nullptr, Free{}};
  int64_t bytes_ = 0;
  std::shared_ptr<VirtualMemory> virtual_memory_;
};

}  // namespace lockstep::cuda
