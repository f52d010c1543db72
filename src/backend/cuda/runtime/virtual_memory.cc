#include "backend/cuda/runtime/virtual_memory.h"

#include <utility>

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

int64_t whole_granules(int64_t bytes, int device) {
  const CUmemAllocationProp properties = memory_of(device);
  size_t granule = 0;
  check_allocation(driver().granularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM), bytes);
  return round_up(bytes, static_cast<int64_t>(granule));
}

}  // namespace

AddressRange::AddressRange(int64_t bytes) : device_(current_device()), bytes_(whole_granules(bytes, device_)) {
  check_allocation(driver().reserve(&first_, bytes_, 0, 0, 0), bytes);
}

AddressRange::~AddressRange() {
  const DeviceScope scope(device_);
  driver().unreserve(first_, bytes_);
}

CUdeviceptr AddressRange::take(int64_t bytes) {
  if (bytes > bytes_ - taken_) check_allocation(CUDA_ERROR_OUT_OF_MEMORY, bytes);
  return first_ + std::exchange(taken_, taken_ + bytes);
}

bool VirtualMemory::is_supported() {
  int supported = 0;
  driver().attribute(&supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, current_device());
  return supported != 0;
}

VirtualMemory::VirtualMemory(int64_t bytes, cudaStream_t stream, std::shared_ptr<AddressRange> range)
    : device_(current_device()),
      stream_(stream),
      bytes_(whole_granules(bytes, device_)),
      range_(range != nullptr ? std::move(range) : std::make_shared<AddressRange>(bytes_)),
      address_(range_->take(bytes_)) {}

VirtualMemory::~VirtualMemory() {
  const DeviceScope scope(device_);
  unmap();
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
