// A vision tower's work on single rows. A warp takes one row. Only the layer norm sums along it: each lane adds its own
// columns first to last, and warp_sum adds the lanes.
#include "backend/cuda/runtime/arithmetic.cuh"
#include "backend/cuda/vision/arguments.h"

namespace lockstep::cuda {
namespace {

__device__ inline int own_row() { return blockIdx.x * kVisionRowWarps + threadIdx.x / 32; }
__device__ inline int own_lane() { return threadIdx.x % 32; }
__device__ inline void store_floats(float* to, float4 x) { *reinterpret_cast<float4*>(to) = x; }

__global__ void cut_patches(const __grid_constant__ PatchArgs args) {
  wait_then_allow_next(args.stamp);
  const int patch = own_row();
  if (patch >= args.rows) return;
  const int line = 3 * args.patch_size;
  const int64_t corner = (int64_t{args.grid.y(patch)} * args.picture_width + args.grid.x(patch)) * line;
  for (int i = own_lane(); i < args.width; i += 32) {
    float value = 0;
    if (i < line * args.patch_size) {
      const uint8_t byte = args.pixels[corner + int64_t{i / line} * 3 * args.picture_width + i % line];
      value = (static_cast<float>(byte) - args.mean[i % 3]) / args.deviation[i % 3];
    }
    args.out[int64_t{patch} * args.width + i] = round_to_bf16(value);
  }
}

__global__ void add_positions(const __grid_constant__ PositionArgs args) {
  wait_then_allow_next(args.stamp);
  const int patch = own_row();
  if (patch >= args.rows) return;
  const PositionTaps taps = position_taps(args.kind, args.side, args.grid, patch);
  float* row = args.residual + int64_t{patch} * args.width;
  for (int i = 4 * own_lane(); i < args.width; i += 128) {
    float4 sum = load_four(row + i);
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) {
      sum = sum + load_four(args.table + int64_t{taps.rows[tap]} * args.width + i) * taps.weights[tap];
    }
    store_floats(row + i, sum);
  }
}

// A row of up to 128 kHeld values stays in registers. With 0, it is read again from the residual.
template <int kHeld>
__global__ void layer_norm(const __grid_constant__ LayerNormArgs args) {
  wait_then_allow_next(args.stamp);
  if (own_row() >= args.rows) return;
  const int64_t start = int64_t{own_row()} * args.width;
  float* row = args.residual + start;
  float4 held[kHeld > 0 ? kHeld : 1];
  const auto for_each_four = [&](auto visit) {
    if constexpr (kHeld > 0) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (128 * i + 4 * own_lane() < args.width) visit(128 * i + 4 * own_lane(), held[i]);
      }
    } else {
      for (int column = 4 * own_lane(); column < args.width; column += 128) {
        held[0] = load_four(row + column);
        visit(column, held[0]);
      }
    }
  };
  if constexpr (kHeld > 0) for_each_four([&](int column, float4& x) { x = load_four(row + column); });
  if (args.update != nullptr) {
    // All loads come before any store, which the compiler could not move them past.
    const auto add = [&](int column, float4& x) { x = x + load_four(args.update + start + column); };
    if constexpr (kHeld > 0) for_each_four(add);
    for_each_four([&](int column, float4& x) {
      if constexpr (kHeld == 0) add(column, x);
      store_floats(row + column, x);
    });
  }
  float sum = 0;
  for_each_four([&](int /*column*/, float4& x) { sum += (x.x + x.y) + (x.z + x.w); });
  const float shift = -warp_sum(sum) / static_cast<float>(args.width);
  const float4 centre = {shift, shift, shift, shift};
  float squares = 0;
  for_each_four([&](int /*column*/, float4& x) { squares += sum_of_squares(x + centre); });
  const float scale = inverse_rms(warp_sum(squares), args.width, args.norm.epsilon);
  for_each_four([&](int column, float4& x) {
    const float4 weight = __ldg(reinterpret_cast<const float4*>(args.norm.weight + column));
    const float4 bias = __ldg(reinterpret_cast<const float4*>(args.bias + column));
    store_four(args.out + start + column, (x + centre) * scale * weight + bias);
  });
}

__device__ inline uint32_t gelu_pair(const GeluArgs& args, uint32_t gates, uint32_t ups) {
  const auto one = [&](float gate, float up) {
    return args.kind == Gelu::kExact ? gate * normcdff(gate) * up : apply_gate(gate, up, args.curve);
  };
  return pack_bf16(one(low_bf16(gates), low_bf16(ups)), one(high_bf16(gates), high_bf16(ups)));
}

__global__ void gelu(const __grid_constant__ GeluArgs args) {
  constexpr int kBatch = 4;
  constexpr uint32_t kOnes = 0x3f803f80;
  wait_then_allow_next(args.stamp);
  if (own_row() >= args.rows) return;
  const auto* from = reinterpret_cast<const uint4*>(args.in + int64_t{own_row()} * args.in_width);
  auto* to = reinterpret_cast<uint4*>(args.out + int64_t{own_row()} * args.width);
  const int units = args.width / 8;
  for (int first = own_lane(); first < units; first += 32 * kBatch) {
    uint4 gates[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) gates[i] = from[min(first + 32 * i, units - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int unit = first + 32 * i;
      if (unit >= units) break;
      const uint4 ups = args.in_width > args.width ? from[units + unit] : uint4{kOnes, kOnes, kOnes, kOnes};
      to[unit] = {gelu_pair(args, gates[i].x, ups.x), gelu_pair(args, gates[i].y, ups.y),
                  gelu_pair(args, gates[i].z, ups.z), gelu_pair(args, gates[i].w, ups.w)};
    }
  }
}

__global__ void clamp(const __grid_constant__ ClampArgs args) {
  wait_then_allow_next(args.stamp);
  if (own_row() >= args.rows) return;
  const float scale = token_scale(args.scales, own_row(), own_lane());
  // A NaN stays one.
  const auto hold = [&](float x) { return x < args.low ? args.low : x > args.high ? args.high : x; };
  for (int i = 4 * own_lane(); i < args.width; i += 128) {
    const int64_t from = int64_t{own_row()} * args.width + i;
    const int64_t to = int64_t{own_row()} * args.out_stride + i;
    const float4 x = (args.in != nullptr ? load_four(args.in + from) : load_four(args.float_in + from)) * scale;
    const float4 result = {hold(x.x), hold(x.y), hold(x.z), hold(x.w)};
    args.out != nullptr ? store_four(args.out + to, result) : store_floats(args.float_out + to, result);
  }
}

__global__ void pool(const __grid_constant__ PoolArgs args) {
  wait_then_allow_next(args.stamp);
  if (own_row() >= args.rows) return;
  const float* first = args.residual + int64_t{own_row()} * args.count * args.width;
  for (int i = 4 * own_lane(); i < args.width; i += 128) {
    float4 sum = {};
    for (int row = 0; row < args.count; ++row) sum = sum + load_four(first + row * args.width + i);
    store_floats(args.out + int64_t{own_row()} * args.width + i,
                 sum * load_four(args.scale + i) + load_four(args.bias + i));
  }
}

__global__ void add_embeddings(const __grid_constant__ AddEmbeddingsArgs args) {
  wait_then_allow_next(args.stamp);
  if (own_row() >= args.rows) return;
  const auto* from = reinterpret_cast<const float4*>(args.embeddings + int64_t{own_row()} * args.stride);
  auto* to = reinterpret_cast<float4*>(args.residual + int64_t{args.targets[own_row()]} * args.width);
  // The host rewrites this memory between steps, so no cached copy of it may serve.
  for (int i = own_lane(); i < args.width / 4; i += 32) to[i] = to[i] + __ldcv(from + i);
}

}  // namespace

Kernel<PatchArgs> cut_patches_kernel() { return cut_patches; }
Kernel<PositionArgs> add_positions_kernel() { return add_positions; }
Kernel<LayerNormArgs> layer_norm_kernel(int width) { return width <= 9 * 128 ? layer_norm<9> : layer_norm<0>; }
Kernel<GeluArgs> gelu_kernel() { return gelu; }
Kernel<ClampArgs> clamp_kernel() { return clamp; }
Kernel<PoolArgs> pool_kernel() { return pool; }
Kernel<AddEmbeddingsArgs> add_embeddings_kernel() { return add_embeddings; }

}  // namespace lockstep::cuda
