// Arguments that are written as an object.
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "text/reply/call_reader.h"
#include "text/reply/json_repair.h"
#include "text/reply/lookahead.h"

namespace lockstep {
namespace {

using Answer = ReplyInput::Answer;

class EmptyReader : public CallReader {
 public:
  bool read(ReplyInput& /*input*/, std::string& json) override {
    json += "{}";
    return true;
  }
};

class MembersReader : public CallReader {
 public:
  explicit MembersReader(char bracket) : bracket_(bracket) {}

  bool read(ReplyInput& input, std::string& json) override {
    if (!std::exchange(has_begun_, true)) repair_.open_object(bracket_, json);
    return repair_.read(input, json);
  }

 private:
  char bracket_;
  bool has_begun_ = false;
  JsonRepair repair_;
};

class EnvelopeReader : public CallReader {
 public:
  bool read(ReplyInput& input, std::string& json) override {
    if (step_ == Step::kStart) {
      streams_ = input.rest().starts_with('{');
      if (input.rest().empty() && !input.ended()) return false;
      step_ = Step::kArguments;
    }
    if (step_ == Step::kArguments) {
      if (!repair_.read(input, streams_ ? json : held_)) return false;
      if (!streams_) json += object_in(held_);
      step_ = Step::kAfterArguments;
    }
    if (step_ == Step::kAfterArguments) {
      if (const Answer more = has_more_members(input); more != Answer::kYes) return more == Answer::kNo;
      repair_ = JsonRepair();
      repair_.open_object('{', other_members_);
      step_ = Step::kOtherMembers;
    }
    return repair_.read(input, other_members_);
  }

  std::string late_name() const override { return name_in_envelope(other_members_); }

 private:
  enum class Step : uint8_t { kStart, kArguments, kAfterArguments, kOtherMembers };

  // OpenAI's API has the arguments as a string, and some models put them in a list.
  static std::string object_in(const std::string& value) {
    const std::string text = unquote_json(value).value_or(value);
    const size_t begin = text.find('{');
    return begin == std::string::npos ? "{}" : repair_json(text.substr(begin));
  }

  static Answer has_more_members(const ReplyInput& input) {
    Lookahead look(input);
    look.skip_spaces();
    if (!look.skip(",")) return look.answer(false);
    look.skip_spaces();
    return look.answer(look.at_one_of("\"'") || look.at("name"));
  }

  Step step_ = Step::kStart;
  bool streams_ = false;
  JsonRepair repair_{JsonRepair::Enclosure::kEnvelope};
  std::string held_;
  std::string other_members_;
};

}  // namespace

std::unique_ptr<CallReader> make_object_reader(const CallHeader& header) {
  if (header.body == CallHeader::Body::kEnvelope) return std::make_unique<EnvelopeReader>();
  if (header.body == CallHeader::Body::kMembers) return std::make_unique<MembersReader>(header.bracket);
  return std::make_unique<EmptyReader>();
}

}  // namespace lockstep
