// MLA's cache write, a block for each token. Warp 0 normalises and stores the latent and the shared key. Warp 1 stores
// the indexer's key and gate and, if the token completes a pool, that pool's key.
#include "backend/cuda/mla/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kLanePairs = kLatentSize / 64;

// A masked latent is still multiplied, by zero, so it must be finite.
__device__ float finite(float x) { return fmaxf(fminf(x, 0x1p120F), -0x1p120F); }

// Within each 32 columns, pair 4 a + b is stored at place 4 b + a. A lane's MMA fragments of the queries and of the
// results then match 16 adjacent bytes of their rows, and need no ldmatrix or shuffle.
__device__ void write_latent(const LatentArgs& args, const LatentToken& token, uint8_t* page, int lane) {
  float2 weights[kLanePairs];
#pragma unroll
  for (int i = 0; i < kLanePairs; ++i)
    weights[i] = reinterpret_cast<const float2*>(args.latent_norm.weight)[32 * i + lane];
  const auto* from = reinterpret_cast<const uint32_t*>(args.keys[blockIdx.x]) + lane;
  auto* to =
      reinterpret_cast<uint32_t*>(page + token.position % kPageTokens * latent_row_bytes(args.shape.shared_size)) +
      lane / 16 * 16 + lane % 4 * 4 + lane / 4 % 4;
  wait_for_previous_kernel(args.stamp);

  const uint32_t shared_pair = args.shape.shared_size > 0 ? from[32 * kLanePairs] : 0;
  float2 pairs[kLanePairs];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kLanePairs; ++i) {
    pairs[i] = {low_bf16(from[32 * i]), high_bf16(from[32 * i])};
    squares += pairs[i].x * pairs[i].x + pairs[i].y * pairs[i].y;
  }
  const float scale = inverse_rms(warp_sum(squares), kLatentSize, args.latent_norm.epsilon);
#pragma unroll
  for (int i = 0; i < kLanePairs; ++i) {
    to[32 * i] = pack_bf16(finite(pairs[i].x * scale * weights[i].x), finite(pairs[i].y * scale * weights[i].y));
  }
  if (args.shape.shared_size > 0) to[32 * kLanePairs] = shared_pair;
}

__device__ float4 layer_normalized(float4 x, float4 weight, float4 bias, float epsilon) {
  const float mean = warp_sum((x.x + x.y) + (x.z + x.w)) * (1.0F / kIndexSize);
  const float4 centred = {x.x - mean, x.y - mean, x.z - mean, x.w - mean};
  return centred * inverse_rms(warp_sum(sum_of_squares(centred)), kIndexSize, epsilon) * weight + bias;
}

__device__ float pooled(const float4 (&keys)[kPoolTokens], const float4 (&gates)[kPoolTokens], float float4::*channel) {
  float largest = gates[0].*channel;
#pragma unroll
  for (const float4& gate : gates) largest = fmaxf(largest, gate.*channel);
  float sum = 0;
  float shares = 0;
#pragma unroll
  for (int i = 0; i < kPoolTokens; ++i) {
    const float share = fast_exp(gates[i].*channel - largest);
    sum = fmaf(share, keys[i].*channel, sum);
    shares += share;
  }
  return sum * fast_reciprocal(shares);
}

// A page's pool keys lie as the A operands of index_scores: [k16 step, lane, register].
__device__ void write_pool_key(float4 key, uint8_t* pool_keys, int pool, int lane) {
  const int step = lane / 8 * 2 + lane % 2;
  auto* to = reinterpret_cast<uint32_t*>(pool_keys) + (32 * step + pool % 8 * 4 + lane % 8 / 2) * 4 + pool / 8;
  to[0] = pack_bf16(key.x, key.y);
  to[2] = pack_bf16(key.z, key.w);
}

__device__ void write_pool(const LatentArgs& args, const LatentToken& token, uint8_t* page, int lane) {
  const float4 weight = load_four(args.index_norm.weight + 4 * lane);
  const float4 bias = load_four(args.index_bias + 4 * lane);
  float4 gates[kPoolTokens];
#pragma unroll
  for (int i = 0; i < kPoolTokens; ++i) gates[i] = load_four(args.pool_bias + i * kIndexSize + 4 * lane);
  uint8_t* pool_keys = page + pool_keys_offset(args.shape.shared_size);
  const int place = token.position % kPageTokens;
  Bf16* kept = reinterpret_cast<Bf16*>(pool_keys + kPoolKeysBytes + place * kPoolInputBytes) + 4 * lane;
  const Bf16* own = args.keys[blockIdx.x] + kLatentSize + args.shape.shared_size + 4 * lane;
  const bool ends_pool = place % kPoolTokens == kPoolTokens - 1;
  wait_for_previous_kernel();

  uint2 inputs[kPoolTokens][2];
#pragma unroll
  for (int i = 0; i < kPoolTokens; ++i) {
    const int back = ends_pool ? kPoolTokens - 1 - i : 0;
    const Bf16* from = back <= token.rows_before ? own - back * args.keys.stride : kept - back * 2 * kIndexSize;
    inputs[i][0] = *reinterpret_cast<const uint2*>(from);
    inputs[i][1] = *reinterpret_cast<const uint2*>(from + kIndexSize);
  }
  *reinterpret_cast<uint2*>(kept) = inputs[kPoolTokens - 1][0];
  *reinterpret_cast<uint2*>(kept + kIndexSize) = inputs[kPoolTokens - 1][1];
  if (!ends_pool) return;
  float4 keys[kPoolTokens];
#pragma unroll
  for (int i = 0; i < kPoolTokens; ++i) {
    keys[i] = layer_normalized(widen(inputs[i][0]), weight, bias, args.index_norm.epsilon);
    gates[i] = gates[i] + widen(inputs[i][1]);
  }
  write_pool_key({pooled(keys, gates, &float4::x), pooled(keys, gates, &float4::y), pooled(keys, gates, &float4::z),
                  pooled(keys, gates, &float4::w)},
                 pool_keys, place / kPoolTokens, lane);
}

__global__ void __launch_bounds__(64) latent_inputs(const __grid_constant__ LatentArgs args) {
  allow_next_kernel();
  const LatentToken token = args.tokens[blockIdx.x];
  uint8_t* page = args.layer + token.page * args.page_bytes;
  if (threadIdx.x < 32) {
    write_latent(args, token, page, threadIdx.x);
  } else if (args.shape.indexer.heads > 0) {
    write_pool(args, token, page, threadIdx.x % 32);
  }
}

}  // namespace

KernelShape<LatentArgs> latent_inputs_kernel() { return {latent_inputs, 64}; }

}  // namespace lockstep::cuda
