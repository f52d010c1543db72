#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backend/step.h"
#include "base/context_overflow.h"
#include "base/error.h"
#include "model/sampling_options.h"

namespace lockstep {

class TokenBans;
class TokenConstraint;
struct Adapter;
struct ExecutorFacts;
struct Image;

using RequestId = uint64_t;

// Immutable, so that the requests made from one list of prompts can share it.
class LogitBiases {
 public:
  using Entry = std::pair<TokenId, float>;

  LogitBiases() = default;
  explicit LogitBiases(std::vector<Entry> entries)
      : entries_(std::make_shared<const std::vector<Entry>>(std::move(entries))) {}
  LogitBiases(std::initializer_list<Entry> entries) : LogitBiases(std::vector(entries)) {}

  const Entry* begin() const { return entries_ ? entries_->data() : nullptr; }
  const Entry* end() const { return entries_ ? entries_->data() + entries_->size() : nullptr; }

 private:
  std::shared_ptr<const std::vector<Entry>> entries_;
};

struct SamplingSettings {
#define LOCKSTEP_MEMBER(Type, member, usual, ...) Type member = usual;
  LOCKSTEP_SAMPLING_OPTIONS(LOCKSTEP_MEMBER)
#undef LOCKSTEP_MEMBER
  LogitBiases logit_bias;
};

// Consecutive tokens of a prompt that are only placeholders, such as an image's: their rows bring embeddings.
struct EmbeddedSpan {
  int first = 0;
  int rows = 0;
  std::string hash;  // the prefix cache takes spans with equal hashes to have equal embeddings and offsets
  std::shared_ptr<const std::vector<float>> embeddings;  // [rows, embedding parts, hidden]
  // For each row, its M-RoPE position less the one that text would have at `first`. The text after the span goes on
  // one above the largest. Empty gives the rows the positions of text.
  std::vector<RopePosition> rope_offsets;
  std::shared_ptr<const Image> picture;  // in place of `embeddings`: the executor's image encoder makes them of this
  bool two_way = false;                  // see TwoWayRows; no step ends inside such a span
  std::optional<TokenId> stand_in;       // the token that the model gets for each of its rows, if not the prompt's
};

inline constexpr int kMaxChoices = 128;

struct Request {
  int prompt_top() const { return prompt_top_logprobs.value_or(top_logprobs); }

  std::vector<TokenId> prompt;
  SamplingSettings sampling;
  uint64_t seed = 0;
  int choices = 1;
  int max_tokens = std::numeric_limits<int>::max();  // the context ends a reply too; 0 only reads the prompt
  std::vector<TokenId> stop_tokens;                  // nothing else stops a reply: pass the model's own here
  int top_logprobs = 0;                              // for the reply and for a scored prompt
  bool score_prompt = false;                         // see Event::prompt_scores
  int keep_logits_every = 0;  // tokens whose position is a multiple of this carry their logits; 0 keeps none
  std::string cache_salt;     // requests share cached prefixes only when their salts are equal
  int tenant = 0;             // tenants get equal shares of the queue and the batch
  // Prompt lengths at which later prompts are likely to branch off, such as the end of the last user message.
  std::vector<int> checkpoint_hints;
  std::shared_ptr<const TokenBans> bans;  // the model's own, which no setting lifts; null bans nothing
  // Called for each choice, on any thread and perhaps on several at once. Empty leaves the reply free.
  std::function<std::unique_ptr<TokenConstraint>()> make_constraint;
  std::vector<EmbeddedSpan> spans;         // in order
  std::shared_ptr<const Adapter> adapter;  // null is none
  bool keep_hidden = false;                // asks for Executor::pool of the prompt's last token
  // Tokens to score, each as the one after the prompt. Only with no reply and no other scores.
  std::vector<TokenId> candidates;

  int min_tokens = 0;  // stop tokens are banned until the reply has this many; a constraint may still end it
  std::shared_ptr<const std::vector<TokenId>> allowed_tokens;  // null allows all
  std::shared_ptr<const TokenBans> bad_words;                  // unlike `bans`, they look at the reply alone

  std::optional<int> prompt_top_logprobs;  // replaces `top_logprobs` for a scored prompt
  bool processed_logprobs = false;         // the reply's are those after penalties, masks, temperature and truncation
  bool keep_ranks = false;
  bool keep_sampling_mask = false;
  std::optional<int> routed_experts_from;  // asks for those of this row of the prompt, and of all later rows
};

// The weights between two updates.
struct WeightsVersion {
  std::string name = "default";  // the trainer's label
  std::string fingerprint;
};

struct OutputToken {
  TokenId id = 0;
  float logprob = 0;
  std::vector<TokenLogprob> top;            // best first
  std::vector<float> logits;                // those it was drawn from or scored by, when the request keeps them
  const WeightsVersion* weights = nullptr;  // that computed it; lives as long as the engine
  // These three are set if the request keeps them.
  int rank = 0;                          // among all tokens, from 1
  std::vector<TokenId> sampling_mask;    // ascending: those that could have been drawn in its place
  std::vector<uint16_t> routed_experts;  // of the row that it was drawn from, as RoutingShape lays them out
};

enum class FinishReason : uint8_t {
  kNone,       // more will follow
  kStop,       // the last token is a stop token
  kLength,     // max_tokens or the context ran out
  kCancelled,  // by Engine::cancel, or because the engine is being destroyed
  kError,
  kAborted,  // by a pause; its tokens so far stand
};

// News of one choice. Every choice ends with exactly one event that has a finish reason.
struct Event {
  int choice = 0;
  int cached_tokens = 0;  // prompt tokens that were read from the prefix cache
  // The next scores of prompt tokens 1, 2, ... (token 0 has none). They come with choice 0, and all of them
  // arrive no later than the first reply token of any choice. Or else the scores of the candidates.
  std::vector<OutputToken> prompt_scores;
  std::vector<OutputToken> tokens;  // the next tokens of the reply; a stop token is included
  FinishReason finish = FinishReason::kNone;
  std::string error;            // with kError
  std::vector<float> hidden;    // once, with choice 0, if the request keeps it
  bool is_usage_error = false;  // the error lies in the request, such as a constraint that leaves no token
  // Those of the next rows of the prompt, short of its last. They arrive as `prompt_scores` do.
  std::vector<uint16_t> prompt_routed_experts;
  const WeightsVersion* hidden_weights = nullptr;  // that computed `hidden`
};

// Runs on the engine's thread between steps, so it must be quick and must not throw. It may submit and cancel.
using EventSink = std::function<void(Event&&)>;

// The queue is full or the engine is draining. The same request may succeed later.
class EngineBusy : public Error {
 public:
  using Error::Error;
};

// The engine is paused or asleep, and takes no new request until it is told to go on.
class EnginePaused : public EngineBusy {
 public:
  using EngineBusy::EngineBusy;
};

// Throws UsageError, naming the field, or ContextOverflow.
void validate(const Request& request, const ExecutorFacts& facts, int context);

}  // namespace lockstep
