#include "text/tokenizer.h"

#include <gtest/gtest.h>

#include "base/context_overflow.h"
#include "base/utf8.h"
#include "text/bpe/tokenizer_spec.h"
#include "text/fixtures.h"

namespace lockstep {
namespace {

std::string repeated(std::string_view text, size_t count) {
  std::string all;
  for (size_t i = 0; i < count; ++i) all += text;
  return all;
}

// Letters that pair up from the word's end, so that the last one decides how the first is merged.
TEST(LongWords, AMergeFarAheadCanChangeEveryEarlierToken) {
  constexpr int kLetters = 20'001;
  TokenizerSpec spec;
  std::vector<std::string> letters(kLetters);
  std::string word;
  for (int i = 0; i < kLetters; ++i) {
    append_utf8(letters[i], static_cast<char32_t>(0x4E00 + i));
    spec.pieces.push_back(letters[i]);
    word += letters[i];
  }
  for (int i = kLetters - 2; i >= 0; --i) {
    spec.merges.push_back(letters[i]);
    spec.merges.push_back(letters[i + 1]);
    spec.pieces.push_back(letters[i] + letters[i + 1]);
  }
  const Tokenizer tokenizer(std::move(spec));
  for (const int count : {kLetters, kLetters - 1}) {
    std::vector<TokenId> expected;
    if (count % 2 == 1) expected.push_back(0);
    for (int i = count % 2; i < count; i += 2) expected.push_back(2 * kLetters - 2 - i);
    EXPECT_EQ(tokenizer.encode(word.substr(0, size_t{3} * count)), expected);
  }
}

TEST(LongWords, UnknownLettersFuseAcrossWindows) {
  TokenizerSpec spec{.fuse_unknown = true, .unknown_piece = 0};
  for (const char* piece : {"<unk>", "a"}) spec.pieces.push_back(piece);
  EXPECT_EQ(Tokenizer(std::move(spec)).encode("a" + repeated("щ", 100'000) + "a"), (std::vector<TokenId>{1, 0, 1}));
}

TEST(Context, ATextThatIsFarTooLongIsRefusedWithALowerBound) {
  for (const char* unit : {"a", "a b", "<|im_start|>", "щ", "\xFF"}) {
    const std::string text = repeated(unit, 200'000);
    try {
      test_tokenizer().encode(text, {.context = 1000});
      ADD_FAILURE() << unit;
    } catch (const ContextOverflow& overflow) {
      EXPECT_EQ(overflow.count, ContextOverflow::Count::kAtLeast);
      EXPECT_GT(overflow.prompt_tokens, 1000);
      EXPECT_LT(overflow.prompt_tokens, std::ssize(test_tokenizer().encode(text)) / 2);
    }
  }
}

TEST(Context, ATextThatFitsKeepsItsTokensHoweverManyBytesItHas) {
  const std::string long_token = "<|tool_call_argument_begin|>";
  const std::string text = repeated(long_token, 50'000);
  EXPECT_EQ(test_tokenizer().encode(text, {.context = 50'000}),
            std::vector(50'000, test_tokenizer().find_added(long_token).value()));

  TokenizerSpec spec;
  for (const char* piece : {" ", "a", "<mask>"}) spec.pieces.push_back(piece);
  spec.added.push_back({.text = "<mask>", .id = 2, .strip_left = true});
  EXPECT_EQ(Tokenizer(std::move(spec)).encode("a" + repeated(" ", 1'000'000) + "<mask>", {.context = 2}),
            (std::vector<TokenId>{1, 2}));
}

}  // namespace
}  // namespace lockstep
