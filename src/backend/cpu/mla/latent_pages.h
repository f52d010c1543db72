#pragma once

#include <span>

#include "backend/cpu/simd/kernels.h"
#include "base/integers.h"

namespace lockstep::cpu {

// One vector for each token of a page, as 16-bit integers in [token][size], then a scale for each token.
class CodedPart {
 public:
  CodedPart(int64_t at, int64_t values) : at_(at), values_(values), size_(round_up(values, kPanelRows)) {}

  int64_t size() const { return size_; }
  int64_t end() const { return size_ == 0 ? at_ : scales_at() + kPageTokens * int64_t{sizeof(float)}; }

  // `values` has room for size() floats, and gets its padding here.
  void write(const Kernels& kernels, float* values, HeadCoding coding, uint8_t* page, int64_t token) const;

  const int16_t* codes(const uint8_t* page, int64_t token) const {
    return reinterpret_cast<const int16_t*>(page + at_) + token * size_;
  }
  float scale(const uint8_t* page, int64_t token) const {
    return reinterpret_cast<const float*>(page + scales_at())[token];
  }

  // Lays out up to a KV split of a sequence's tokens as consecutive pages of HeadLayout{size()}: as keys, and with
  // `as_values` also as values.
  void gather(const uint8_t* const* pages, std::span<const int32_t> positions, bool as_values, uint8_t* split) const;

 private:
  int64_t scales_at() const { return at_ + kPageTokens * size_ * int64_t{sizeof(int16_t)}; }

  int64_t at_;
  int64_t values_;
  int64_t size_;
};

// One latent layer's part of a page. A token's vectors are contiguous, because sparse attention reads single tokens.
// The indexer's keys and gates stay after they are pooled, so that a sequence can go on from any position.
struct LatentLayout {
  // Fails for a shape that the back end cannot run.
  explicit LatentLayout(const LatentShape& shape);

  // FP32, as [channel][pool_lanes].
  int64_t pool_keys_at() const { return index_gates.end(); }
  int64_t bytes() const { return pool_keys_at() + index_keys.size() * pool_lanes * int64_t{sizeof(float)}; }

  CodedPart latents;
  CodedPart shared_keys;
  CodedPart index_keys;
  CodedPart index_gates;
  int64_t pool_lanes;  // the pools of a page, rounded up to whole vectors
};

}  // namespace lockstep::cpu
