#include "backend/cuda/lora/plan.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "backend/common/adapters.h"
#include "backend/cuda/weights/packing.h"
#include "base/error.h"
#include "formats/scalars.h"

namespace lockstep::cuda {
namespace {

// The place of a value of `b`, in values. `output` counts from the part's first strip.
int64_t operand_index(const UpdatePlace& place, int output, int rank) {
  const int column = output % kUnitOutputs;
  const int lane = 4 * (column / 4 * 2 + column % 2) + rank % 8 / 2;
  const int64_t unit = int64_t{rank / kRankTile} * place.strips * kStripUnits + output / kUnitOutputs;
  return (unit * 32 + lane) * 8 + column % 4 / 2 * 4 + rank % kRankTile / 8 * 2 + rank % 2;
}

}  // namespace

std::vector<LoraTile> plan_lora_tiles(const Step& step) {
  if (highest_adapter(step) == 0) return {};
  std::map<int, std::vector<int32_t>> rows_by_adapter;
  for (const StepSequence& sequence : step.sequences) {
    std::vector<int32_t>& rows = rows_by_adapter[sequence.adapter];
    for (int row = 0; row < sequence.rows; ++row) rows.push_back(sequence.first_row + row);
  }
  std::vector<LoraTile> tiles;
  for (auto& [adapter, rows] : rows_by_adapter) {
    rows.resize(round_up<size_t>(rows.size(), kLoraTokens), -1);
    for (size_t first = 0; first < rows.size(); first += kLoraTokens) {
      std::copy_n(&rows[first], kLoraTokens, tiles.emplace_back(LoraTile{adapter}).rows);
    }
  }
  return tiles;
}

LoraLayout plan_lora_layout(const AdapterShape& shape) {
  validate(shape);
  if (shape.inputs % kTileCols != 0 || shape.part_rows.size() > kMaxLoraParts) {
    fail("the CUDA back end needs adapted matrices of up to {} parts whose width is a multiple of {}", kMaxLoraParts,
         kTileCols);
  }
  LoraLayout layout{.inputs = shape.inputs,
                    .outputs = shape.gated ? shape.part_rows[0] : total_rows(shape),
                    .rank_tiles = ceil_div(shape.rank, kRankTile),
                    .k_parts = ceil_div(shape.inputs, kShrinkPartCols),
                    .slot_bytes = kSlotHeaderBytes};
  int first_output = 0;
  for (const int rows : shape.part_rows) {
    UpdatePlace& place = layout.places[layout.parts++];
    place.first_output = first_output;
    place.first_strip = first_output / kStripOutputs;
    place.strips = ceil_div(first_output + rows, kStripOutputs) - place.first_strip;
    place.a = layout.slot_bytes;
    place.b = place.a + int64_t{2} * layout.rank_tiles * kRankTile * shape.inputs;
    layout.slot_bytes = place.b + int64_t{kStripBytes} * layout.rank_tiles * place.strips;
    if (!shape.gated) first_output += rows;
  }
  return layout;
}

std::vector<uint8_t> pack_updates(const AdapterShape& shape, std::span<const LowRankUpdate> updates) {
  const LoraLayout layout = plan_lora_layout(shape);
  std::vector<uint8_t> slot(layout.slot_bytes);
  for (int part = 0; part < layout.parts; ++part) {
    const LowRankUpdate& update = updates[part];
    const UpdatePlace& place = layout.places[part];
    const UpdateHeader header{ceil_div(update.rank, kRankTile), update.scale};
    std::memcpy(&slot[part * sizeof(header)], &header, sizeof(header));
    std::ranges::transform(update.a, reinterpret_cast<uint16_t*>(&slot[place.a]), float_to_bf16);
    auto* operands = reinterpret_cast<uint16_t*>(&slot[place.b]);
    const float* value = update.b.data();
    for (int row = 0; row < shape.part_rows[part]; ++row) {
      const int output = place.first_output % kStripOutputs + row;
      for (int rank = 0; rank < update.rank; ++rank)
        operands[operand_index(place, output, rank)] = float_to_bf16(*value++);
    }
  }
  return slot;
}

LoraWorkspace plan_lora_workspace(const AdapterShape& shape, int tokens) {
  const LoraLayout layout = plan_lora_layout(shape);
  LoraWorkspace workspace{.stride = round_up(layout.outputs, kStripOutputs) * (shape.gated ? 2 : 1)};
  workspace.low = int64_t{4} * tokens * workspace.stride;
  // Each adapter, and the rows without one, may end in a tile that is not full.
  const int64_t tiles = std::min(tokens, tokens / kLoraTokens + shape.slots + 1);
  workspace.bytes =
      workspace.low + tiles * layout.parts * layout.rank_tiles * layout.k_parts * kLoraTokens * kRankTile * 4;
  return workspace;
}

}  // namespace lockstep::cuda
