#include "model/working_rows.h"

#include <algorithm>

namespace lockstep {
namespace {

class RowsList {
 public:
  RowsList(int step_rows, int hidden) : step_rows_(step_rows), hidden_(hidden) {}

  void add(RowsUse use, int width, RowsKind kind = RowsKind::kActivation) {
    const RowsSpec spec{use, kind, step_rows_, width};
    if (std::find(specs.begin(), specs.end(), spec) == specs.end()) specs.push_back(spec);
  }

  void add_layer(const LayerDescription& layer) {
    std::visit([&](const auto& shape) { add_mixer(shape); }, layer.mixer);
    add(RowsUse::kMixed, mixed_width(layer));
    if (layer.query_rank > 0) {
      add(RowsUse::kQueryLow, layer.query_rank, RowsKind::kFloat);
      add(RowsUse::kQueryLowNormalized, layer.query_rank, RowsKind::kNormalized);
    }
    if (layer.feed_forward_width > 0) add(RowsUse::kInner, layer.feed_forward_width);
    if (layer.experts) add(RowsUse::kExpertInput, hidden_, RowsKind::kNormalized);
    if (layer.experts && layer.feed_forward_width > 0) {
      add(RowsUse::kRouterInput, hidden_, RowsKind::kNormalized);
      add(RowsUse::kExpertBranch, hidden_, RowsKind::kFloat);
    }
    if (layer.residual != Residual::kPlain) add(RowsUse::kBranch, hidden_, RowsKind::kFloat);
    if (layer.residual == Residual::kMixed) {
      add(RowsUse::kStreams, kStreams * hidden_, RowsKind::kFloat);
      add(RowsUse::kMixing, kMixingWidth, RowsKind::kFloat);
    }
  }

  std::vector<RowsSpec> specs;

 private:
  void add_mixer(const AttentionShape& shape) { add(RowsUse::kProjected, shape.projected_width()); }
  void add_mixer(const DeltaShape& shape) {
    add(RowsUse::kProjected, shape.projected_width());
    if (shape.has_channel_decay()) add(RowsUse::kGates, 2 * shape.output_width());
  }
  void add_mixer(const LatentShape& shape) {
    add(RowsUse::kProjected, shape.key_width());
    add(RowsUse::kQueries, shape.query_width());
    add(RowsUse::kAbsorbed, shape.absorbed_width());
    add(RowsUse::kAttended, shape.absorbed_width());
  }

  int step_rows_;
  int hidden_;
};

}  // namespace

std::vector<RowsSpec> working_rows(const ModelDescription& description, const BackendInfo& backend, int step_rows,
                                   bool with_draft_head) {
  const int hidden = description.hidden;
  const int tile = std::min(step_rows, backend.head_tile);
  RowsList rows(step_rows, hidden);
  rows.specs = {{RowsUse::kSelected, RowsKind::kNormalized, tile, hidden},
                {RowsUse::kLogits, RowsKind::kFloat, tile, description.vocabulary}};
  rows.add(RowsUse::kStream, hidden, RowsKind::kFloat);
  rows.add(RowsUse::kNormalized, hidden, RowsKind::kNormalized);
  for (int index = 0; index < description.layer_count(with_draft_head); ++index)
    rows.add_layer(description.layer(index));
  if (with_draft_head) {
    rows.add(RowsUse::kDraftEmbedded, hidden, RowsKind::kFloat);
    rows.add(RowsUse::kDraftJoined, 2 * hidden);
    rows.add(RowsUse::kDraftStream, hidden, RowsKind::kFloat);
  }
  return rows.specs;
}

}  // namespace lockstep
