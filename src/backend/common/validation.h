// What every back end demands of its arguments. Each function fails with an Error that names the cause.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/capabilities.h"
#include "backend/step.h"

namespace lockstep {

// All that can be known about a step without its resources.
void validate(const Step& step, int program_id);
// Fails unless the step keeps at least `columns` routed experts, and has just these rows.
void validate_routed_experts(const Step& step, int rows, int columns);
// A sequence's pages, from position 0 to its last row.
std::span<const int32_t> pages_of(const Step& step, const StepSequence& sequence);
std::span<const StepOutput> outputs_of(const Step& step, int first, int64_t count);
// The arguments of place_embeddings and keep_hidden.
void validate_embeddings(const Step& step, const Rows& residual);
void validate_hidden_rows(const Step& step, const Rows& residual);
// The arguments of gate_embeddings.
void validate_parts(const Rows& context, const Rows& embedded, int part, const Rows& gate);
// The arguments of hold_rows and count_tokens. Each returns the number of rows that its last argument will then have.
int validate_holds(const Step& step, const Rows& normalized, const Rows& held);
int validate_count_updates(const Step& step, const Rows& counts);
// The arguments of select_outputs and sample.
void validate_selection(std::span<const StepOutput> outputs, const Rows& normalized, const Rows* held);
void validate_counts(std::span<const StepOutput> outputs, const Rows& logits, const Rows* counts);
// The arguments of blend_streams and join_draft_stream.
void validate_blend(const Rows& normed, const Rows& low, const GroupShape& up, const Rows* blended, const Rows& input);
void validate_draft_stream(const Step& step, const Rows& embedded, const Rows& source, int stream, const Rows& left,
                           const Rows& right);

void require_kind(const Rows& rows, RowsKind kind);
// For an argument that may be of either other kind.
void refuse_kind(const Rows& rows, RowsKind kind);
// The rows are of that kind, and `count` rows of that width fit them.
void require_room(const Rows& rows, RowsKind kind, int64_t count, int64_t width);
void require_distinct(const Rows& in, const Rows& out);

// Shapes that contradict themselves. These read no weights, and a back end's own limits come on top.
void validate(const MatrixSource& source);
void validate(const ExpertsSource& source);
void validate(const GroupShape& shape);
void validate(const CacheShape& shape);
// The same, and that all values are there: for make_* and refill.
void validate_weights(const ExpertsSource& source);
void validate_weights(const GroupShape& shape, std::span<const float> values);

// `held` is what the resource was made from. Its data is not read.
void validate_refill(const MatrixSource& held, const MatrixSource& source);
void validate_refill(const ExpertsSource& held, const ExpertsSource& source);
void validate_refill(int64_t held_values, std::span<const float> values);

// Validates every part of `needs` and asks the back end for its size, which fails for what it cannot run.
Support support_by_sizes(const Capabilities& backend, const Needs& needs);

// Every matrix of the layer: the routers, then gate, up and down of each expert, the shared one last.
std::vector<MatrixView> matrices_of(const ExpertsSource& source);

}  // namespace lockstep
