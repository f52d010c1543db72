#pragma once

#include <memory>
#include <vector>

#include "backend/common/host_steps.h"
#include "backend/reference/arithmetic.h"

namespace lockstep::reference {

// The values and scales of each matrix that a refill brought. Until then a back end reads the model's own memory.
using Copies = std::vector<std::vector<uint8_t>>;

struct HostMatrix final : Matrix {
  explicit HostMatrix(const MatrixSource& source) : source(source) {}
  MatrixSource source;
  Copies copies;
};

struct HostGroups final : GroupedMatrix {
  HostGroups(const GroupShape& shape, ConstFloats values) : shape(shape), values(values.begin(), values.end()) {}
  GroupShape shape;
  std::vector<float> values;
};

struct HostExperts final : Experts {
  explicit HostExperts(const ExpertsSource& source) : source(source) {}
  ExpertsSource source;
  Copies copies;
};

// Rows of every kind are FP32.
struct HostRows final : Rows {
  HostRows(RowsKind kind, int capacity, int width) : Rows(kind, capacity, width), table(0, width) {}
  Table table;
};

// Fails, and leaves the rows as they are, unless they are of that kind and the table fits them.
void store(Table table, Rows& rows, RowsKind kind);

std::unique_ptr<Operations> make_operations(HostSteps& steps, int threads);

}  // namespace lockstep::reference
