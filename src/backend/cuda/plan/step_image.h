#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "backend/cuda/plan/mixer_plan.h"

namespace lockstep::cuda {

// An array inside the image.
struct Section {
  int offset = 0;  // in 32-bit words
  int count = 0;
};

struct TileSections {
  Section items;
  Section folds;
  int fold_tokens = 0;  // the most that one of the folds has
  int64_t keys = 0;     // summed over the items
};

struct AttentionSections {
  TileSections short_tiles;
  TileSections long_tiles;
  Section long_tokens;
};

// Everything that kernels need to know about a step, in one block that goes to the GPU with a single copy.
struct StepImage {
  std::vector<int32_t> words;
  Section tokens;
  Section source_rows;
  Section outputs;
  Section delta_runs;
  Section delta_records;
  int short_delta_runs = 0;  // those without records
  std::map<AttentionGeometry, AttentionSections> attention;
  // Pages, then edits and masks. It comes last, so that no section's place depends on its length.
  Section pool;

  // Whether the step lists every sequence's pages, and one more than the largest number of each kind that it names.
  bool has_pages = true;
  int page_limit = 0;
  int slot_limit = 0;
  int token_limit = 0;
  int drawn_limit = 0;
  int source_row_limit = 0;

  // Steps with equal layouts launch the same grids with the same arguments.
  std::vector<int> layout() const;
};

// Fails on a step that contradicts itself.
StepImage make_step_image(const Step& step, const std::set<AttentionGeometry>& geometries, const Machine& machine);

}  // namespace lockstep::cuda
