#include "engine/record_cache.h"

#include <gtest/gtest.h>

#include "engine/random_tokens.h"

namespace lockstep {
namespace {

const RecordKind kKind{.scope = {.salt = "a"}, .bytes = 3};

// Each depends on all the tokens up to its own.
std::vector<std::byte> records_of(const std::vector<TokenId>& tokens, int from, int end) {
  std::vector<std::byte> records;
  uint32_t hash = 0;
  for (int index = 0; index < end; ++index) {
    hash = hash * 31 + tokens[index] + 1;
    for (int byte = 0; index >= from && byte < kKind.bytes; ++byte) records.push_back(std::byte(hash >> 8 * byte));
  }
  return records;
}

void write_all(RecordCache& cache, const std::vector<TokenId>& tokens, const RecordKind& kind = kKind) {
  cache.write(kind, {tokens}, 0, records_of(tokens, 0, length(tokens)));
}

TEST(RecordCache, ReturnsWhatWasWrittenAndStaysWithinItsBound) {
  for (const int64_t bound : {int64_t{500}, int64_t{3000}, int64_t{20000}, RecordCache::kDefaultBytes}) {
    RecordCache cache(bound);
    RandomTokens random(bound, 3);
    std::vector<std::vector<TokenId>> texts{{}};
    for (int round = 0; round < 400; ++round) {
      std::vector<TokenId> text = texts[random.between(0, length(texts) - 1)];
      text.resize(std::max(0, length(text) - random.between(0, 100)));
      text = random.extend(text, random.between(1, 120));
      const int known = cache.known(kKind, {text});
      int longest = 0;
      for (const auto& earlier : texts) longest = std::max(longest, common_prefix(earlier, text));
      ASSERT_TRUE(bound == RecordCache::kDefaultBytes ? known == longest : known <= longest) << known;
      const int from = random.between(0, known);
      ASSERT_EQ(cache.read(kKind, {text}, from, known), records_of(text, from, known));
      for (int first = from, end = 0; first < length(text); first = end) {
        end = random.between(first + 1, length(text));
        cache.write(kKind, {text}, first, records_of(text, first, end));
        ASSERT_LE(cache.bytes(), bound);
      }
      texts.push_back(text);
    }
  }
}

TEST(RecordCache, LeavesOutRecordsBehindAGap) {
  RecordCache cache;
  const std::vector<TokenId> text = RandomTokens(1, 48).draw(200);
  cache.write(kKind, {text}, 0, records_of(text, 0, 70));
  cache.write(kKind, {text}, 71, records_of(text, 71, 200));
  EXPECT_EQ(cache.known(kKind, {text}), 70);
}

TEST(RecordCache, DropsTheLeastRecentlyUsedFromItsEnd) {
  RandomTokens random(1, 48);
  const std::vector texts{random.draw(256), random.draw(256), random.draw(64)};
  RecordCache measure;
  write_all(measure, texts[0]);
  RecordCache cache(2 * measure.bytes());
  write_all(cache, texts[0]);
  write_all(cache, texts[1]);
  cache.read(kKind, {texts[0]}, 0, 256);
  write_all(cache, texts[2]);
  EXPECT_EQ(cache.known(kKind, {texts[0]}), 256);
  EXPECT_EQ(cache.known(kKind, {texts[1]}), 128);
  EXPECT_EQ(cache.known(kKind, {texts[2]}), 64);
}

}  // namespace
}  // namespace lockstep
