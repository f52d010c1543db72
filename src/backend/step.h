#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "base/integers.h"

namespace lockstep {

inline constexpr int kPageTokens = 64;
inline constexpr int kMaxTentative = 6;
inline constexpr int kMaxTopLogprobs = 128;

// One sequence's consecutive tokens in a step. A sequence appears at most once.
struct StepSequence {
  int32_t first_row = 0;  // into Step::tokens; sequences follow one another without gaps
  int32_t rows = 0;
  int32_t position = 0;    // the first row's cache index; 0 starts from an empty state, whatever the slot held
  int32_t first_page = 0;  // into Step::pages, which lists the sequence's pages from position 0 to its last row
  int32_t state_slot = 0;
  // The last `tentative` rows (fewer than `rows`, at most kMaxTentative) are drafts that may be taken back.
  int32_t tentative = 0;
  // How many tentative rows of the slot's previous step were kept. They lie just before `position`.
  // A copied slot carries its tentative rows along, so the count applies to the copy too.
  int32_t kept = 0;
  int32_t adapter = 0;  // 0 is none
};

// What one output changes about one token. apply_edit in sampling/math.h defines the result.
struct LogitEdit {
  TokenId token = 0;
  int32_t uses = 0;  // in the reply, beyond those that have been counted: drafts
  float add = 0;     // the logit bias
};

// A running sequence has a place: its row among the token counts, and among the held rows. Both outlive a step.

// Brings one place's token counts up to date. A place appears at most once in a step.
struct CountUpdate {
  int32_t place = 0;
  int32_t restarts = 0;       // when not 0, all counts are first set to zero
  int32_t first_token = 0;    // into Step::counted_tokens: those of the prompt, then those of the reply
  int32_t prompt_tokens = 0;  // only with `restarts`
  int32_t reply_tokens = 0;
};

// Keeps a row's input to the LM head, so that a later step can draw from it. A place appears at most once in a step.
struct RowHold {
  int32_t row = 0;
  int32_t place = 0;
};

// Stands in StepOutput::row for the row that an earlier step held in `place`. It is its own inverse.
constexpr int32_t held_row(int place) { return -1 - place; }

// A row whose logits are wanted, and how to draw a token from them.
struct StepOutput {
  int32_t row = 0;
  TokenId forced = -1;  // when not negative, this token is scored and nothing is drawn
  float temperature = 0;
  int32_t top_k = 0;  // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  int32_t counts = -1;  // the place whose token counts the penalties go by; with none, they go by the edits alone
  int32_t top_logprobs = 0;
  // The noise is a function of these three and the candidate token.
  uint64_t seed = 0;
  int32_t choice = 0;
  int32_t position = 0;    // that the drawn token will have
  int32_t first_edit = 0;  // into Step::edits; sorted by token, each token once
  int32_t edits = 0;
  int32_t first_mask_word = -1;  // into Step::masks, ceil(vocabulary / 32) words whose set bits allow a token
  // Logprobs and ranks are those of the distribution that the token is drawn from. A forced token's never are.
  bool processed_logprobs = false;
  bool keep_rank = false;
  int32_t sampling_mask_words = 0;  // ceil(vocabulary / 32) keeps the sampling mask; a forced token has none
};

// Stands in Step::tokens for the token that output `index` of the previous step drew, which the host has not seen yet.
constexpr TokenId drawn_token(int index) { return -1 - index; }

// Time, height and width. A text token has the same position on all three axes.
using RopePosition = std::array<int32_t, 3>;

// Rows of one sequence that, in layers with a window, also see those of them that come later: an image's, in Gemma.
struct TwoWayRows {
  int32_t first_row = 0;
  int32_t rows = 0;
};

// A flat list of tokens over the paged cache. Prefill, decode and verification are all this one call.
// A step may have outputs and no tokens. Its outputs and holds then name the rows that the step before it left.
struct Step {
  std::vector<TokenId> tokens;
  std::vector<StepSequence> sequences;
  std::vector<int32_t> pages;
  std::vector<StepOutput> outputs;
  std::vector<LogitEdit> edits;
  std::vector<uint32_t> masks;
  std::vector<int32_t> source_rows;  // draft steps only: per token, the row of an earlier step that it continues
  bool keep_logits = false;
  // One for each token. When it is empty, a row's position on every axis is its cache index.
  // The causal mask and the window always go by cache index.
  std::vector<RopePosition> rope_positions;
  std::vector<int32_t> embedded_rows;  // ascending: the rows that bring an embedding in place of their token's
  std::vector<float> embeddings;       // [embedded_rows, embedding_parts, hidden]
  std::vector<int32_t> hidden_rows;    // in any order: the rows whose final hidden state is wanted
  std::vector<CountUpdate> count_updates;
  std::vector<TokenId> counted_tokens;  // those of a reply may be drawn_token()
  std::vector<RowHold> holds;
  int32_t routed_experts = 0;       // when not 0, each row's are kept: this is their number over all the MoE layers
  int32_t embedding_parts = 1;      // the parts after the first are added to the residual after the first layers
  std::vector<TwoWayRows> two_way;  // ascending
};

// Of a sequence's row `index` in this step.
inline RopePosition rope_position(const Step& step, const StepSequence& sequence, int index) {
  const int32_t cache_index = sequence.position + index;
  if (step.rope_positions.empty()) return {cache_index, cache_index, cache_index};
  return step.rope_positions[sequence.first_row + index];
}

// Logprobs are NaN if any of the unmodified logits is not finite.
struct TokenLogprob {
  TokenId token = 0;
  float logprob = 0;
};

struct Sample {
  TokenLogprob drawn;
  // The first `top_logprobs`, best first, ties to the lower id. Processed ones leave out tokens with no probability.
  std::vector<TokenLogprob> top;
  int32_t rank = 0;                    // of the drawn token in that order, from 1; 0 unless it is kept
  std::vector<TokenId> sampling_mask;  // ascending: the tokens that could have been drawn
};

struct StepResult {
  std::vector<Sample> samples;  // one per output
  std::vector<float> logits;    // [outputs, vocabulary] when the step asked to keep them
  std::vector<float> hidden;    // [hidden_rows, hidden]
  // [rows, step.routed_experts]: for each MoE layer in turn, the experts that the row went to, best first
  std::vector<uint16_t> routed_experts;
};

}  // namespace lockstep
