// What a sublayer is once it is built: closures over the back end's weights and rows. A sublayer ends by normalising
// the residual for whatever comes next, so that a back end can fuse its last GEMM, the sum and that RMSNorm.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "backend/operations.h"

namespace lockstep {

class Builder;

// How a sublayer, or the LM head, reads the residual.
struct Entry {
  Norm norm;
  Rows* normalized = nullptr;
  std::function<void(Operations&)> read;  // set where that takes more than the norm
  Norm stream_norm;                       // for gated streams, in place of `norm`
};

// Starts an MTP head's residual from the next tokens' embeddings, and from the trunk's rows or, if deeper, its own.
using DraftInput = std::function<void(Operations&, const Rows& embedded, bool is_deeper)>;

// A residual connection. The default is a plain sum, which the branch's last operation does itself.
struct Joint {
  Entry entry;
  std::function<void(Operations&)> start;  // runs before a first sublayer's entry
  Rows* branch = nullptr;                  // where the branch leaves its output for `join`
  std::function<void(Operations&, const Entry& next)> join;
  // The ends of its stack. The first is given the entry that reads through the final norm alone.
  std::function<Entry(Builder&, const Entry&)> head_entry = [](Builder& /*builder*/, const Entry& plain) {
    return plain;
  };
  std::function<DraftInput(Builder&, const Norm& embedding_norm, const Norm& hidden_norm)> draft_input;  // if its own
};

// One sublayer's turn in a step.
struct Pass {
  Operations& ops;
  Cache& cache;
  Rows& residual;
  const Joint& joint;
  const Entry& next;
  bool only_caches = false;  // the step ends with the last sublayer that adds to the cache

  const Rows& input() const { return *joint.entry.normalized; }

  void project_and_join(const Rows& in, const Matrix& matrix) const {
    if (!joint.join) return ops.project_add_normalize(in, matrix, residual, next.norm, *next.normalized);
    ops.project(in, matrix, *joint.branch);
    joint.join(ops, next);
  }
};

struct Branch {
  std::string summary;  // for `info`
  // Rows of one name and width are shared. A branch that reads its input while it writes the next needs its own.
  std::string_view input = "normalized";
  std::function<void(const Pass&)> forward;
  bool only_reads_cache = false;  // a mixer that adds nothing to it
};

}  // namespace lockstep
