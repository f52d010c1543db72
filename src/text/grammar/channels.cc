#include "text/grammar/channels.h"

#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/grammar/calls.h"
#include "text/grammar/rules/basic_rules.h"
#include "text/reply/harmony.h"

namespace lockstep::grammar {
namespace {

constexpr std::string_view kNextMessage = "<|start|>assistant";

class ChannelRules {
 public:
  ChannelRules(const ReplyFormat& format, Rules& rules, Budget& budget)
      : format_(format), rules_(rules), budget_(budget) {}

  void add_answer(const Rule* answer) { last_->add(sequence({literal("<|channel|>final"), type_, answer})); }
  void add_remark(const Rule* text) { last_->add(sequence({literal("<|channel|>commentary<|message|>"), text})); }

  // The template names the tool before the channel, and the models mostly do so after it.
  void add_calls(const std::vector<NamedArguments>& tools) {
    if (tools.empty()) return;
    const Rule* channel = one_of({"<|channel|>commentary", "<|channel|>analysis"});
    const Rule* to = literal(" to=functions.");
    auto* before_channel = rules_.make<ChoiceRule>();
    auto* after_channel = rules_.make<ChoiceRule>();
    for (const auto& [name, arguments] : tools) {
      before_channel->add(sequence({literal(name), channel, type_, arguments}));
      after_channel->add(sequence({literal(name), type_, arguments}));
    }
    last_->add(sequence({to, before_channel}));
    last_->add(sequence({channel, to, after_channel}));
  }

  // Up to where the reply's parser ends a message of content.
  const Rule* free_text() {
    const Rule* next = sequence({literal(kNextMessage.substr(harmony::kTokenStart.size())), last_});
    return until(std::string(harmony::kEnd).append(harmony::kTokenStart), next, true);
  }

  const Rule* whole(bool may_end_in_reasoning) {
    const Rule* thought =
        until(std::string(harmony::kEnd), sequence({literal(kNextMessage), last_}), may_end_in_reasoning);
    if (format_.starts_in_reasoning) return thought;
    return rules_.make<ChoiceRule>(
        std::vector<const Rule*>{sequence({literal(harmony::kAnalysisHeader), thought}), last_});
  }

 private:
  const Rule* literal(std::string_view text) {
    budget_.spend(16 + text.size());
    return rules_.make<LiteralRule>(std::string(text));
  }
  const Rule* sequence(std::vector<const Rule*> parts) { return rules_.make<SequenceRule>(std::move(parts)); }
  const Rule* one_of(std::initializer_list<std::string_view> texts) {
    auto* choice = rules_.make<ChoiceRule>();
    for (const std::string_view text : texts) choice->add(literal(text));
    return choice;
  }
  const Rule* until(std::string marker, const Rule* next, bool may_end) {
    return rules_.make<FreeTextRule>(std::vector<FreeTextRule::Marker>{{std::move(marker), next}}, may_end);
  }

  const ReplyFormat& format_;
  Rules& rules_;
  Budget& budget_;
  ChoiceRule* last_ = rules_.make<ChoiceRule>();  // any message but reasoning
  // The end of a header.
  const Rule* type_ = sequence({one_of({"", " json", " <|constrain|>json", "<|constrain|>json", " <|constrain|>JSON"}),
                                literal(harmony::kMessage)});
};

}  // namespace

const Rule* compile_channels(const Rule* answer, const ReplyFormat& format, std::string_view only_tool, Rules& rules,
                             Budget& budget) {
  if (!format.prefill.empty()) {
    if (answer == nullptr) fail<UsageError>("no call can follow the prefilled start of an answer");
    return answer;
  }
  ChannelRules channels(format, rules, budget);
  if (answer != nullptr) channels.add_answer(answer);
  const std::vector<NamedArguments> tools = compile_tools(format, only_tool, nullptr, rules, budget);
  if (answer == nullptr && tools.empty()) fail<UsageError>("there is no tool '{:.100}'", only_tool);
  channels.add_calls(tools);
  return channels.whole(false);
}

const Rule* compile_channel_guard(const ReplyFormat& format, Rules& rules, Budget& budget) {
  ChannelRules channels(format, rules, budget);
  const Rule* text = channels.free_text();
  channels.add_answer(text);
  channels.add_remark(text);
  channels.add_calls(compile_tools(format, "", text, rules, budget));
  return format.prefill.empty() ? channels.whole(true) : text;
}

}  // namespace lockstep::grammar
