#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/allocator.h"
#include "model/adapters/adapter.h"
#include "model/sublayers/builder.h"

namespace lockstep {

// A back end's slots for adapters, beside every matrix that can take one.
class AdapterTable {
 public:
  AdapterTable() = default;
  // `weights` are those of the blueprint that lists `matrices`. With no slots, nothing is made.
  AdapterTable(std::vector<AdaptableMatrix> matrices, std::span<Resource* const> weights, Allocator& allocator,
               int slots, int rank);

  // If it fails, the slot may hold parts of both adapters. The layers of other stages are passed over.
  void fill(int slot, const Adapter& adapter, Stage stage);
  const std::vector<std::unique_ptr<Adapters>>& resources() const { return resources_; }

 private:
  std::vector<AdaptableMatrix> matrices_;
  Allocator* allocator_ = nullptr;
  std::vector<std::unique_ptr<Adapters>> resources_;
};

}  // namespace lockstep
