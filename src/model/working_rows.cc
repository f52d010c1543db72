#include "model/working_rows.h"

#include <algorithm>

namespace lockstep {
namespace {

// The head serves at most this many outputs at a time, which bounds the memory for logits.
// A CPU needs far fewer than a GPU to hide the reading of the weights.
constexpr int kDeviceHeadTile = 256;
constexpr int kHostHeadTile = 48;

}  // namespace

std::vector<RowsSpec> working_rows(const ModelDescription& description, const BackendInfo& backend, int step_rows,
                                   bool with_draft_head) {
  const int hidden = description.hidden;
  const int tile = std::min(step_rows, backend.has_host_tier ? kDeviceHeadTile : kHostHeadTile);
  std::vector<RowsSpec> specs = {{RowsUse::kSelected, RowsKind::kActivation, tile, hidden},
                                 {RowsUse::kLogits, RowsKind::kFloat, tile, description.vocabulary}};
  const auto add = [&](RowsUse use, int width, RowsKind kind = RowsKind::kActivation) {
    const RowsSpec spec{use, kind, step_rows, width};
    if (std::find(specs.begin(), specs.end(), spec) == specs.end()) specs.push_back(spec);
  };
  add(RowsUse::kStream, hidden, RowsKind::kFloat);
  add(RowsUse::kNormalized, hidden);
  for (int index = 0; index < description.layer_count(with_draft_head); ++index) {
    const LayerDescription& layer = description.layer(index);
    add(RowsUse::kProjected, projected_width(layer));
    add(RowsUse::kMixed, mixed_width(layer));
    if (layer.experts) {
      add(RowsUse::kExpertInput, hidden);
    } else {
      add(RowsUse::kInner, layer.feed_forward_width);
    }
  }
  if (with_draft_head) {
    add(RowsUse::kDraftEmbedded, hidden, RowsKind::kFloat);
    add(RowsUse::kDraftJoined, 2 * hidden);
    add(RowsUse::kDraftStream, hidden, RowsKind::kFloat);
  }
  return specs;
}

}  // namespace lockstep
