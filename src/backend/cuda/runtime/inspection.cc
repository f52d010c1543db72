#include "backend/cuda/runtime/inspection.h"

#include <algorithm>

#include "backend/cuda/residual/arguments.h"
#include "formats/scalars.h"

namespace lockstep::cuda {
namespace {

template <class T, class Convert>
void upload_padded(Gpu& gpu, std::span<const float> values, const DeviceRows& rows, T* to, Convert convert) {
  std::vector<T> padded(static_cast<size_t>(rows.count) * rows.stride());
  for (int64_t row = 0; row < rows.count; ++row) {
    const auto first = values.begin() + row * rows.width;
    std::transform(first, first + rows.width, padded.begin() + row * rows.stride(), convert);
  }
  gpu.copy(to, padded.data(), std::ssize(padded) * int64_t{sizeof(T)});
  gpu.synchronize();
}

}  // namespace

void upload_rows(Gpu& gpu, std::span<const float> values, DeviceRows& rows) {
  const int64_t count = std::ssize(values) / rows.width;
  if (count > rows.capacity) fail("{} rows do not fit {}", count, rows.capacity);
  rows.count = static_cast<int>(count);
  rows.token_scales = {};
  if (rows.kind == RowsKind::kFloat) return upload_padded(gpu, values, rows, rows.floats(), [](float x) { return x; });
  upload_padded(gpu, values, rows, rows.gemm_input(), float_to_bf16);
}

std::vector<float> download_rows(Gpu& gpu, const DeviceRows& rows) {
  std::vector<float> values(static_cast<size_t>(rows.count) * rows.width);
  if (values.empty()) return values;
  Buffer widened;
  if (rows.kind != RowsKind::kFloat) {
    widened = Buffer::on_device(int64_t{4} * rows.count * rows.stride());
    gpu.serialize_next_launch();
    gpu.launch(widen_kernel(), {rows.count},
               WidenArgs{nullptr, rows.gemm_input(), rows.token_scales, rows.stride(), widened.as<float>()}, {"widen"});
  }
  const float* from = rows.kind == RowsKind::kFloat ? rows.floats() : widened.as<float>();
  const size_t row_bytes = rows.width * sizeof(float);
  check(cudaMemcpy2DAsync(values.data(), row_bytes, from, rows.stride() * sizeof(float), row_bytes, rows.count,
                          cudaMemcpyDefault, gpu.stream()),
        "reading rows");
  gpu.synchronize();
  return values;
}

double measure_read_rate(Gpu& gpu, int64_t free_bytes) {
  constexpr int kThreads = 512;
  constexpr int kPasses = 12;
  constexpr int64_t kBlockBytes = int64_t{16} * kReadUnits * kThreads;
  const int64_t blocks = std::min(free_bytes / 4 * 3, int64_t{4} << 30) / kBlockBytes;
  const Buffer memory = gpu.allocate(blocks * kBlockBytes);
  const Event start = make_event();
  const Event end = make_event();
  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    // The second launch is timed, so that the first hides the cost of starting one.
    for (const Event* event : {&start, &end}) {
      gpu.serialize_next_launch();
      gpu.launch(read_kernel(), {static_cast<int>(blocks), 1, kThreads},
                 ReadArgs{nullptr, memory.as(), memory.as<uint32_t>()}, {"read"});
      check(cudaEventRecord(event->get(), gpu.stream()), "measuring memory");
    }
    gpu.synchronize();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "measuring memory");
    best = std::max(best, static_cast<double>(memory.bytes()) / milliseconds * 1e3);
  }
  return best;
}

}  // namespace lockstep::cuda
