#include "text/bpe/space_prefix.h"

namespace lockstep {

SpacePrefix find_space_prefix(const TokenizerSpec& spec) {
  for (const NormalizerStep& step : spec.normalizer) {
    if (step.kind == NormalizerStep::Kind::kPrepend) return SpacePrefix::kEveryPart;
  }
  for (const PreTokenizerStep& step : spec.pre_tokenizer) {
    if (step.kind == PreTokenizerStep::Kind::kPrefixAlways) return SpacePrefix::kWhereMissing;
    if (step.kind == PreTokenizerStep::Kind::kPrefixFirst) return SpacePrefix::kFirstPart;
  }
  return SpacePrefix::kNone;
}

void set_space_prefix(SpacePrefix prefix, TokenizerSpec& spec) {
  using Kind = PreTokenizerStep::Kind;
  const std::string mark(kSpaceMark);
  spec.strip_leading_space = prefix != SpacePrefix::kNone;
  spec.normalizer.clear();
  spec.pre_tokenizer.clear();
  if (prefix == SpacePrefix::kNone || prefix == SpacePrefix::kEveryPart) {
    if (prefix == SpacePrefix::kEveryPart) spec.normalizer.push_back({NormalizerStep::Kind::kPrepend, "", mark});
    spec.normalizer.push_back({NormalizerStep::Kind::kReplace, " ", mark});
  } else {
    spec.pre_tokenizer.push_back({Kind::kReplaceSpaces, mark});
    spec.pre_tokenizer.push_back({prefix == SpacePrefix::kFirstPart ? Kind::kPrefixFirst : Kind::kPrefixAlways, mark});
  }
}

}  // namespace lockstep
