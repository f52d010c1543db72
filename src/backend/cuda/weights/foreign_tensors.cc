#include "backend/cuda/weights/foreign_tensors.h"

#include <algorithm>

#include "backend/cuda/weights/scan_arguments.h"
#include "base/content_hash.h"

namespace lockstep::cuda {

void ForeignTensors::await_default_stream(int gpu) {
  const DeviceScope scope(gpu);
  check(cudaStreamSynchronize(cudaStreamLegacy), "waiting for a trainer's tensors");
}

void ForeignTensors::download(const uint8_t* from, std::span<uint8_t> to) {
  const DeviceScope scope(card_.device());
  card_.copy(to.data(), from, std::ssize(to));
  card_.synchronize();
}

std::vector<ValueScan> ForeignTensors::scan(std::span<const MatrixView> matrices) {
  constexpr int kThreads = 256;
  constexpr int kBlocksPerSm = 8;
  const DeviceScope scope(card_.device());
  std::vector<ScanSums> sums(matrices.size());
  const Buffer on_device = card_.allocate(std::ssize(sums) * int64_t{sizeof(ScanSums)});
  for (size_t index = 0; index < matrices.size(); ++index) {
    // Rows are multiples of 64 values, so the last unit is whole.
    const int64_t units = stored_bytes(matrices[index]) / kHashUnitBytes;
    const int64_t blocks = std::min<int64_t>(ceil_div<int64_t>(units, kThreads), card_.features().sms * kBlocksPerSm);
    card_.serialize_next_launch();
    card_.launch(value_scan_kernel(), {static_cast<int>(blocks), 1, kThreads},
                 ValueScanArgs{.matrix = matrices[index], .units = units, .sums = on_device.as<ScanSums>() + index},
                 {"scan"});
  }
  card_.copy(sums.data(), on_device.as(), on_device.bytes());
  card_.synchronize();
  std::vector<ValueScan> scans;
  scans.reserve(sums.size());
  for (const ScanSums& sum : sums) scans.push_back({sum.hash, sum.not_finite == 0});
  return scans;
}

void ForeignTensors::finish_refills() {
  const DeviceScope scope(card_.device());
  card_.synchronize();
}

}  // namespace lockstep::cuda
