#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/integers.h"
#include "text/reply_format.h"
#include "text/reply_rules.h"
#include "text/stop_strings.h"

namespace lockstep {

class Tokenizer;

struct ReplyEvent {
  enum class Kind {
    kReasoning,
    kContent,
    kCallStart,      // `text` is the tool's whole name.
    kCallArguments,  // `text` is the next fragment of a JSON object.
    kCallEnd,        // The call's fragments are complete. Absent if the reply was cut off inside it.
  };
  Kind kind;
  std::string text;    // Valid UTF-8; empty only for kCallEnd.
  int call_index = 0;  // Counts from 0.
};

// Splits a reply into reasoning, content and tool calls as it streams. The joined result does not depend on how the
// bytes were divided. Stop strings apply to content alone, which with the default format is all the text, and to
// the markers around reasoning and calls. Under `rules` they end a reply only where it is complete.
//
// It reads on from the format's prefill, of which it reports only a call that is still open. Any method throws a
// UsageError once the reply is known to break the rules.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyFormat format, const StopStrings& stop_strings = {},
                       std::shared_ptr<const ReplyRules> rules = nullptr);
  ReplyParser(ReplyParser&&) noexcept;
  ReplyParser& operator=(ReplyParser&&) noexcept;
  ~ReplyParser();

  // Control tokens add no text unless the format shows them or has them as markers, but a stop string can spell one.
  std::vector<ReplyEvent> push(const Tokenizer& tokenizer, TokenId token);
  std::vector<ReplyEvent> push(std::string_view bytes);
  // Releases what was held back. `cut_off` says that a length limit ended the reply, not the model.
  std::vector<ReplyEvent> finish(bool cut_off);

  // While they are paused, stop strings are text like any other.
  void pause_stops(bool paused);
  // Whether the reply would meet the rules if it ended here. Always false inside JSON, which ends by itself.
  bool may_end() const;
  // The stop string that ended the reply. Once set, further input is ignored.
  const std::optional<std::string>& matched_stop() const;
  bool in_reasoning() const;
  int call_count() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
