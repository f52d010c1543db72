// The operations that multiply by a Matrix.
#include <algorithm>

#include "backend/common/validation.h"
#include "backend/cuda/lora/lora.h"
#include "backend/cuda/operations.h"

namespace lockstep::cuda {
namespace {

GemmInput checked_input(const Rows& in, const DeviceMatrix& matrix, bool gated) {
  if (in.width != matrix.inputs) fail("rows of {} values cannot meet a matrix of {} columns", in.width, matrix.inputs);
  if (matrix.gated != gated) fail("a gated matrix serves project_gated, and no other operation");
  return GemmInput(device_rows(in));
}

Gemms::Target target_of(const DeviceRows& out, Epilogue epilogue) {
  void* rows = epilogue == Epilogue::kFloat ? static_cast<void*>(out.floats()) : out.activations();
  return {epilogue, static_cast<uint8_t*>(rows), out.stride()};
}

// Gate and up differ in packing, so they run apart, and a third kernel combines them.
void multiply_gate_pair(Gpu& gpu, Gemms& gemms, const GemmInput& in, const DeviceMatrix& matrix, Bf16* out,
                        int stride) {
  gemms.multiply(in, matrix.submatrices[0], {Epilogue::kActivation, reinterpret_cast<uint8_t*>(out), stride});
  gemms.multiply(in, matrix.submatrices[1], {Epilogue::kActivation, gpu.workspace().as(), stride});
  const GatePairArgs args{.gate = out,
                          .up = gpu.workspace().as<Bf16>(),
                          .stride = stride,
                          .curve = gate_curve(matrix.submatrices[0].gating)};
  gpu.launch(gate_pair_kernel(), {in.tokens}, args, {"gate"});
}

}  // namespace

void CudaOperations::project(const Rows& in, const Matrix& matrix, Rows& out) {
  const DeviceMatrix& weights = device_matrix(matrix);
  const GemmInput input = checked_input(in, weights, false);
  const Gemms::Target target =
      target_of(device_rows(out), out.kind == RowsKind::kFloat ? Epilogue::kFloat : Epilogue::kActivation);
  require_distinct(in, out);
  const bool is_adapted = takes_adapters(runner_, in, weights);
  runner_.will_write(out, in.count, weights.outputs);
  if (is_adapted) return multiply_with_adapters(gpu_, runner_, gemms_, input, weights, target);
  if (in.count > 0) gemms_.multiply_matrix(input, weights, target);
}

void CudaOperations::project_gated(const Rows& in, const Matrix& matrix, Rows& out) {
  const DeviceMatrix& weights = device_matrix(matrix);
  const GemmInput input = checked_input(in, weights, true);
  const Gemms::Target target = target_of(device_rows(out), Epilogue::kGated);
  require_distinct(in, out);
  const bool is_adapted = takes_adapters(runner_, in, weights);
  runner_.will_write(out, in.count, weights.outputs);
  if (is_adapted) return multiply_with_adapters(gpu_, runner_, gemms_, input, weights, target);
  if (in.count == 0) return;
  if (weights.submatrices.size() == 1) return gemms_.multiply_matrix(input, weights, target);
  const int most = static_cast<int>(std::min<int64_t>(in.count, gpu_.workspace().bytes() / (2 * target.stride)));
  for (int first = 0; first < in.count; first += most) {
    multiply_gate_pair(gpu_, gemms_, input.piece(first, most), weights,
                       device_rows(out).activations() + int64_t{first} * target.stride, target.stride);
  }
}

void CudaOperations::project_add_normalize(const Rows& in, const Matrix& matrix, Rows& residual, const Norm& norm,
                                           Rows& normalized) {
  const DeviceMatrix& weights = device_matrix(matrix);
  const GemmInput input = checked_input(in, weights, false);
  check_rows(residual, in.count, weights.outputs);
  require_distinct(in, normalized);
  const bool is_adapted = takes_adapters(runner_, in, weights);
  NormalizeArgs ending = prepare_normalize(residual, norm, normalized);
  if (is_adapted) {
    multiply_with_adapters(gpu_, runner_, gemms_, input, weights,
                           {Epilogue::kActivation, reinterpret_cast<uint8_t*>(ending.normalized), ending.width});
    ending.update = ending.normalized;
    return launch_normalize(ending, in.count);
  }
  if (in.count == 0) return;
  const bool is_gemv = Gemms::fuses_rms_norm(weights, in.count);
  gemms_.multiply_add_normalize(input, weights, ending, is_gemv ? defer_scales(normalized, norm) : nullptr);
}

}  // namespace lockstep::cuda
