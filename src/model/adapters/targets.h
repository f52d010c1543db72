#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "model/adapters/adapter.h"
#include "model/model.h"

namespace lockstep {

// One of a model's matrices, as an adapter may name it.
struct AdapterTarget {
  TensorKey key;
  std::vector<std::string> modules;  // its names in a text-only transformers model, the usual one first
  int rows = 0;
  int cols = 0;
  bool is_adaptable = false;
  // For each row or column of the model's file, the one in transformers that it holds. Empty where they agree.
  std::vector<int> row_order;
  std::vector<int> column_order;
};

std::vector<AdapterTarget> adapter_targets(const Model& model);

// For checks and benchmarks: updates to every adaptable matrix, each about a quarter as large as its inputs.
std::shared_ptr<const Adapter> random_adapter(const Model& model, int rank, uint64_t seed);

}  // namespace lockstep
