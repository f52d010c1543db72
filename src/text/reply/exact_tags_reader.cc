// Arguments between tags, in the one form that a grammar allows. A value ends at its closing tag or at a follower.
#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "text/reply/call_reader.h"
#include "text/reply/typed_value.h"

namespace lockstep {
namespace {

using Answer = ReplyInput::Answer;

class ExactTagsReader : public CallReader {
 public:
  ExactTagsReader(const ArgumentTags& tags, const ParameterTypes& types)
      : tags_(tags),
        framed_close_(std::string(tags.framing).append(tags.value_close)),
        arguments_(types, Spelling::kExact) {
    value_ends_.insert(value_ends_.end(), tags.followers.begin(), tags.followers.end());
  }

  bool read(ReplyInput& input, std::string& json) override {
    Answer answer = Answer::kYes;
    while (answer == Answer::kYes) answer = step(input, json);
    if (answer == Answer::kNotYet) return false;
    arguments_.close(json);
    return true;
  }

 private:
  enum class Step : uint8_t { kKeyTag, kKey, kValueTag, kValue };

  // kNo ends the arguments.
  Answer step(ReplyInput& input, std::string& json) {
    switch (step_) {
      case Step::kKeyTag:
        return input.skip_spaces() ? go(Step::kKey, input.skip(tags_.key_open)) : Answer::kNotYet;
      case Step::kKey:
        key_ += input.take_until(std::array{tags_.key_close});
        return go(Step::kValueTag, input.skip(tags_.key_close));
      case Step::kValueTag:
        if (!tags_.value_open.empty() && !input.skip_spaces()) return Answer::kNotYet;
        if (input.skip(tags_.value_open) == Answer::kNotYet || skip_framing(input) == Answer::kNotYet) {
          return Answer::kNotYet;
        }
        arguments_.begin_value(std::exchange(key_, {}), json);
        return go(Step::kValue, Answer::kYes);
      case Step::kValue:
        return go(Step::kKeyTag, read_value(input, json));
    }
    return Answer::kNo;
  }

  // An empty value shares its framing with the follower.
  Answer skip_framing(ReplyInput& input) const {
    const Answer follows = input.has_any(tags_.followers);
    return follows == Answer::kNo ? input.skip(tags_.framing) : follows;
  }

  Answer read_value(ReplyInput& input, std::string& json) {
    arguments_.append(input.take_until(value_ends_), json);
    Answer closed = input.skip(framed_close_);
    if (closed == Answer::kNo) closed = input.skip(tags_.value_close);
    if (closed == Answer::kNo) closed = input.has_any(tags_.followers);
    if (closed == Answer::kYes) arguments_.end_value(json);
    return closed;
  }

  Answer go(Step step, Answer answer) {
    if (answer == Answer::kYes) step_ = step;
    return answer;
  }

  const ArgumentTags& tags_;
  const std::string framed_close_;
  std::vector<std::string_view> value_ends_ = {framed_close_, tags_.value_close};
  TypedArguments arguments_;
  Step step_ = Step::kKeyTag;
  std::string key_;
};

}  // namespace

std::unique_ptr<CallReader> make_exact_tags_reader(const ArgumentTags& tags, const ParameterTypes& types) {
  return std::make_unique<ExactTagsReader>(tags, types);
}

}  // namespace lockstep
