#include "text/bpe/word_splitter.h"

#include "base/error.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace lockstep {
namespace {

constexpr size_t kMaxSteps = 16;
constexpr size_t kMaxGrowth = 32;  // NFKC can make a text 11 times longer.
constexpr size_t kMaxInsertedBytes = 16;

std::string lowercase(std::string_view text) {
  std::string out;
  for (size_t position = 0; position < text.size();) append_lower(out, next_code_point(text, position));
  return out;
}

std::string replace_matches(std::string_view text, const Regex& regex, std::string_view replacement) {
  std::string out;
  size_t copied = 0;
  for (size_t next = 0; const auto match = regex.find_next(text, next);) {
    out.append(text, copied, match->begin - copied).append(replacement);
    copied = match->end;
  }
  return out.append(text, copied);
}

// Whether a stretch joins the word before it, given which of the two are matches.
bool joins(SplitBehavior behavior, bool previous_matched, bool matched) {
  switch (behavior) {
    case SplitBehavior::kMergedWithPrevious:
      return matched && !previous_matched;
    case SplitBehavior::kMergedWithNext:
      return previous_matched && !matched;
    case SplitBehavior::kContiguous:
      return previous_matched == matched;
    default:
      return false;
  }
}

template <class Visit>
void for_each_word(std::string_view text, const Regex& regex, const PreTokenizerStep& step, const Visit& visit) {
  std::optional<Regex::Match> word;  // Held back, since the next stretch may join it.
  bool previous_matched = false;
  size_t position = 0;
  const auto take = [&](size_t end, bool matched) {
    if (word && joins(step.behavior, previous_matched, matched)) {
      word->end = end;
    } else if (!matched || step.behavior != SplitBehavior::kRemoved) {
      if (word) visit(*word);
      word = {position, end};
    }
    previous_matched = matched;
    position = end;
  };
  for (size_t next = 0; const auto match = regex.find_next(text, next);) {
    if (match->begin > position) take(match->begin, step.invert);
    take(match->end, !step.invert);
  }
  if (position < text.size()) take(text.size(), step.invert);
  if (word) visit(*word);
}

}  // namespace

WordSplitter::WordSplitter(const TokenizerSpec& spec) {
  if (spec.normalizer.size() > kMaxSteps || spec.pre_tokenizer.size() > kMaxSteps) {
    fail("the tokenizer has more than {} normalizer or pre-tokenizer steps", kMaxSteps);
  }
  const auto check_inserted = [](const std::string& text) {
    if (text.size() > kMaxInsertedBytes) fail("the tokenizer inserts a text of over {} bytes", kMaxInsertedBytes);
  };
  for (const NormalizerStep& step : spec.normalizer) {
    check_inserted(step.text);
    normalizer_.push_back({step, std::nullopt});
    if (step.kind == NormalizerStep::Kind::kReplace) normalizer_.back().regex.emplace(step.pattern);
  }
  for (const PreTokenizerStep& step : spec.pre_tokenizer) {
    pre_tokenizer_.push_back({step, std::nullopt});
    if (step.kind == PreTokenizerStep::Kind::kSplit) {
      pre_tokenizer_.back().regex.emplace(step.text);
    } else {
      check_inserted(step.text);
    }
  }
}

std::string WordSplitter::normalize(std::string_view text) const {
  std::string out(text);
  for (const auto& [step, regex] : normalizer_) {
    switch (step.kind) {
      case NormalizerStep::Kind::kUnicode:
        out = normalize_unicode(out, step.form);
        break;
      case NormalizerStep::Kind::kLowercase:
        out = lowercase(out);
        break;
      case NormalizerStep::Kind::kPrepend:
        if (!out.empty()) out.insert(0, step.text);
        break;
      case NormalizerStep::Kind::kReplace:
        out = replace_matches(out, *regex, step.text);
        break;
    }
    if (out.size() > kMaxGrowth * text.size()) fail("the tokenizer makes a text over {} times longer", kMaxGrowth);
  }
  return out;
}

void WordSplitter::run_step(size_t index, std::string_view text, bool first, const WordSink& sink) const {
  if (text.empty()) return;
  if (index == pre_tokenizer_.size()) return sink(text);
  const auto& [step, regex] = pre_tokenizer_[index];
  if (step.kind == PreTokenizerStep::Kind::kSplit) {
    for_each_word(text, *regex, step, [&](Regex::Match word) {
      run_step(index + 1, text.substr(word.begin, word.end - word.begin), first && word.begin == 0, sink);
    });
  } else if (step.kind == PreTokenizerStep::Kind::kReplaceSpaces) {
    run_step(index + 1, replace_all(text, " ", step.text), first, sink);
  } else if (!text.starts_with(step.text) && (first || step.kind == PreTokenizerStep::Kind::kPrefixAlways)) {
    run_step(index + 1, step.text + std::string(text), first, sink);
  } else {
    run_step(index + 1, text, first, sink);
  }
}

}  // namespace lockstep
