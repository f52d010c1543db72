#include "backend/cuda/runtime/virtual_memory.h"

#include "backend/cuda/runtime/device.h"
#include "base/error.h"
#include "base/integers.h"
#include "base/units.h"

namespace lockstep::cuda {
namespace {

#define LOCKSTEP_DRIVER_FUNCTION(name) driver_function<decltype(name)>(#name)

struct Driver {
  decltype(&cuDeviceGetAttribute) attribute = LOCKSTEP_DRIVER_FUNCTION(cuDeviceGetAttribute);
  decltype(&cuMemGetAllocationGranularity) granularity = LOCKSTEP_DRIVER_FUNCTION(cuMemGetAllocationGranularity);
  decltype(&cuMemAddressReserve) reserve = LOCKSTEP_DRIVER_FUNCTION(cuMemAddressReserve);
  decltype(&cuMemAddressFree) unreserve = LOCKSTEP_DRIVER_FUNCTION(cuMemAddressFree);
  decltype(&cuMemCreate) create = LOCKSTEP_DRIVER_FUNCTION(cuMemCreate);
  decltype(&cuMemRelease) release = LOCKSTEP_DRIVER_FUNCTION(cuMemRelease);
  decltype(&cuMemMap) map = LOCKSTEP_DRIVER_FUNCTION(cuMemMap);
  decltype(&cuMemUnmap) unmap = LOCKSTEP_DRIVER_FUNCTION(cuMemUnmap);
  decltype(&cuMemSetAccess) set_access = LOCKSTEP_DRIVER_FUNCTION(cuMemSetAccess);
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

// The driver's codes for these failures are the runtime's too.
void check_allocation(CUresult status, int64_t bytes) {
  if (status != CUDA_SUCCESS) check(static_cast<cudaError_t>(status), "allocating " + format_bytes(bytes));
}

CUmemAllocationProp memory_of(int device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  return properties;
}

}  // namespace

bool VirtualMemory::is_supported() {
  int supported = 0;
  driver().attribute(&supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, current_device());
  return supported != 0;
}

VirtualMemory::VirtualMemory(int64_t bytes, cudaStream_t stream) : device_(current_device()), stream_(stream) {
  const CUmemAllocationProp properties = memory_of(device_);
  size_t granule = 0;
  check_allocation(driver().granularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM), bytes);
  bytes_ = round_up(bytes, static_cast<int64_t>(granule));
  check_allocation(driver().reserve(&address_, bytes_, 0, 0, 0), bytes);
}

VirtualMemory::~VirtualMemory() {
  const DeviceScope scope(device_);
  unmap();
  driver().unreserve(address_, bytes_);
}

void VirtualMemory::map() {
  const CUmemAllocationProp properties = memory_of(device_);
  CUmemGenericAllocationHandle memory = 0;
  check_allocation(driver().create(&memory, bytes_, &properties, 0), bytes_);
  const CUresult status = driver().map(address_, bytes_, 0, memory, 0);
  driver().release(memory);  // It lives for as long as it is mapped.
  check_allocation(status, bytes_);
  is_mapped_ = true;
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check_allocation(driver().set_access(address_, bytes_, &access, 1), bytes_);
}

void VirtualMemory::unmap() {
  if (!is_mapped_) return;
  cudaStreamSynchronize(stream_);
  driver().unmap(address_, bytes_);
  is_mapped_ = false;
}

}  // namespace lockstep::cuda
