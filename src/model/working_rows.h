#pragma once

#include <cstdint>
#include <vector>

#include "backend/backend.h"
#include "model/description.h"

namespace lockstep {

enum class RowsUse : uint8_t {
  kStream,
  kNormalized,
  kProjected,
  kMixed,
  kInner,        // inside a plain feed-forward
  kExpertInput,  // the normalised stream, which an expert layer reads while it writes the next
  kRouterInput,
  kGates,
  kQueryLow,
  kQueryLowNormalized,
  kQueries,
  kAbsorbed,
  kAttended,
  kBranch,
  kExpertBranch,
  kStreams,
  kMixing,
  kSelected,
  kLogits,
  kDraftEmbedded,
  kDraftJoined,
  kDraftStream,
};

struct RowsSpec {
  RowsUse use;
  RowsKind kind;
  int capacity;
  int width;

  bool operator==(const RowsSpec&) const = default;
};

// The rows that the forward pass works in. Layers of one width share them.
std::vector<RowsSpec> working_rows(const ModelDescription& description, const BackendInfo& backend, int step_rows,
                                   bool with_draft_head);

}  // namespace lockstep
