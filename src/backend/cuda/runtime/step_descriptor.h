#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "backend/cuda/attention/plan.h"
#include "backend/cuda/delta/plan.h"
#include "backend/cuda/mla/plan.h"

namespace lockstep::cuda {

// The kinds of attention among the loaded layers.
struct Geometries {
  std::set<AttentionGeometry> attention;
  std::set<LatentGeometry> latent;
  bool places_rows = false;
};

// Everything that kernels need to know about a step, in one block that goes to the GPU with a single copy.
struct StepDescriptor {
  std::vector<int32_t> words;
  Section tokens;
  Section rope_positions;
  Section source_rows;
  Section embedded_rows;
  Section hidden_rows;
  Section outputs;
  Section holds;
  Section count_lists;  // one CountLists, or none if the step counts nothing
  Section lora_tiles;   // none if no sequence has an adapter
  Section delta_runs;
  Section delta_records;
  Section row_places;         // none unless a loaded layer reads them
  int decode_delta_runs = 0;  // those without records
  std::map<AttentionGeometry, AttentionSections> attention;
  std::map<LatentGeometry, LatentSections> latent;
  // Pages, then edits, count updates and counted tokens. It comes last, so that no section's place depends on its
  // length.
  Section pool;

  // For the operations' checks: whether every sequence's pages are listed, and one more than the largest index named.
  bool has_pages = true;
  int page_limit = 0;
  int slot_limit = 0;
  int token_limit = 0;
  int drawn_limit = 0;
  int source_row_limit = 0;
  int highest_adapter = 0;

  // Steps with equal layouts launch the same grids with the same arguments.
  std::vector<int> layout() const;
};

// The step has passed validate().
StepDescriptor make_step_descriptor(const Step& step, const Geometries& geometries, const GpuFeatures& features);

}  // namespace lockstep::cuda
