#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "model/weights/tensor_spec.h"

namespace lockstep {

inline constexpr int kMaxAdapterRank = 512;
inline constexpr int kMaxAdapterSlots = 256;

// A LoRA adapter on the host, in the row and column order of one model's file. It never changes once it is shared.
struct Adapter {
  // The matrix's outputs gain scale * (in * a^T) * b^T.
  struct Update {
    int rank = 0;
    float scale = 1;
    std::vector<float> a;  // [rank, inputs]
    std::vector<float> b;  // [outputs, rank]
  };

  Adapter() = default;
  explicit Adapter(std::map<TensorKey, Update> all);

  std::map<TensorKey, Update> updates;
  int rank = 0;       // the largest
  uint64_t hash = 0;  // of every value: it stands for the adapter in the prefix cache and in fingerprints
};

}  // namespace lockstep
