#pragma once

#include <algorithm>
#include <vector>

#include "engine/sequence.h"

namespace lockstep {

// A sequence's share of a step.
struct StepEntry {
  SequencePtr sequence;
  int first_row = 0;
  int position = 0;
  int rows = 0;  // none if it draws from a held row
  int first_output = 0;
  int scores = 0;           // outputs that score prompt tokens or candidates; they come first
  int first_scored = 0;     // the position of the token that the first of them scores
  bool draws = false;       // one more output draws a token
  int verified_drafts = 0;  // and so does one for each of the first drafts: all but those that lack a mask
  bool ends_prompt = false;
  int hidden = -1;  // into the step's hidden rows
  std::vector<TokenId> drafts;

  // Candidates all have the position after the prompt.
  int scored_position(int score) const { return std::min(first_scored + score, sequence->prompt_tokens()); }
};

// What must be remembered of a launched step to make sense of its result.
struct StepRecord {
  std::vector<StepEntry> entries;
  int decoding = 0;  // sequences
  int drafts = 0;
  int prefill_rows = 0;
  double launched_at = 0;
  // Of a step that is launched in two parts: its outputs are yet to be launched, and its layers to be collected.
  bool outputs_due = false;
  bool layers_outstanding = false;
  bool outputs_outstanding = false;  // also of a step that is launched whole
  StepResult layers;                 // if they were collected apart
};

// Lays sequences out as a step, rows first and then outputs, and moves each past the rows that it is given.
class StepBuilder {
 public:
  explicit StepBuilder(const ExecutorFacts& facts)
      : routed_experts_(facts.routing.computed_width()),
        embedding_parts_(facts.embedding_parts),
        hidden_(facts.hidden) {}

  // Starts another step in the same buffers, which masks make megabytes long.
  void clear();
  // One token, perhaps not yet seen by the host, and then the sequence's drafts.
  void add_decode(const SequencePtr& sequence);
  // The next `rows` known tokens, the last `tentative` of which a checkpoint will be able to leave out.
  void add_prefill(const SequencePtr& sequence, int rows, int tentative);
  // A draw from the row that the sequence has held, now that its mask has come.
  void add_held(const SequencePtr& sequence, StepRecord& record);
  // The outputs of the record's sequences that have not ended meanwhile. One that lacks its mask holds its row instead.
  void add_outputs(StepRecord& record);
  // Once the layers have been launched by themselves, leaves a step that takes only outputs.
  void drop_rows();

  int rows() const { return length(step_.tokens); }
  const Step& step() const { return step_; }
  StepRecord& record() { return record_; }

 private:
  StepEntry& add_entry(const SequencePtr& sequence, int rows, int tentative);
  void add_draw(StepEntry& entry);
  void add_embeddings(const StepEntry& entry);
  void add_draw_outputs(StepEntry& entry);

  int routed_experts_;  // for each row of a step that keeps them
  int embedding_parts_;
  int hidden_;
  Step step_;
  StepRecord record_;
};

// Those of the prompt's tokens and then of the reply's first. Empty if every position is its cache index.
std::vector<RopePosition> prompt_rope_positions(const Request& request);

// Lists `rows` rows of the sequence from `position`, with their pages, RoPE positions and adapter. The caller adds the
// tokens afterwards.
StepSequence& add_sequence(Step& step, const Sequence& sequence, int position, int rows);

}  // namespace lockstep
