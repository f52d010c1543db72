#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "backend/backend.h"
#include "model/vision/image_encoder.h"
#include "model/vision/tower.h"

namespace lockstep {

struct TowerBytes {
  int64_t weights = 0;
  int64_t rows = 0;
};

// Reads no weight. Fails with the cause if the back end cannot run the tower.
TowerBytes measure_tower(const Tower& tower, const Capabilities& backend);

// A tower's weights and rows on a back end.
class LoadedTower final : public ImageEncoder {
 public:
  // The back end must outlive it. The model must have a tower.
  LoadedTower(const Model& model, Backend& backend);

  double encode(const Image& picture, double rows, PictureEncoding& encoding) override;

  // What tower_hash() would give for files with the present weights.
  uint64_t hash() const { return tower_hash(*tower_, hashes_); }
  // Replaces tensors by others of the same shapes and types, with no step outstanding. Their memory need not stay.
  void refill(const TowerTensors& tensors);
  std::vector<Resource*> weights() const;
  std::vector<Resource*> rows() const;

 private:
  void fill(const TowerTensors& tensors);
  std::vector<float> launch(const Image& picture, const PatchGrid& grid, int first_stage, int end_stage);

  std::shared_ptr<const Tower> tower_;
  Backend& backend_;
  double row_flops_;  // of the decoder
  int alignment_;
  std::deque<std::vector<uint8_t>> copies_;  // which a back end without its own memory may compute from
  TowerResources resources_;
  std::vector<uint64_t> hashes_;  // of each tensor
};

}  // namespace lockstep
