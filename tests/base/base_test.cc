#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/strings.h"
#include "base/text_encoding.h"
#include "base/units.h"
#include "base/utf8.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

class Files : public testing::Test {
 protected:
  Files() { fs::create_directories(folder_); }
  ~Files() override { fs::remove_all(folder_); }

  const fs::path folder_ = fs::temp_directory_path() / fmt::format("lockstep-base-{}", getpid());
  const fs::path path_ = folder_ / "file";
};

TEST_F(Files, EveryEncodingAndLineEndReadsLikeACleanFile) {
  for (const std::string& saved : {
           "ab\n🦊"s,
           "ab\r🦊"s,
           "\xEF\xBB\xBF"s + "ab\r\n🦊",
           "\xFF\xFE"s + "a\0b\0\r\0\n\0\x3E\xD8\x8A\xDD"s,
           "\xFE\xFF\0a\0b\0\n\xD8\x3E\xDD\x8A"s,
           "\0\0\xFE\xFF\0\0\0a\0\0\0b\0\0\0\n\0\x01\xF9\x8A"s,
           "\xFF\xFE\0\0a\0\0\0b\0\0\0\n\0\0\0\x8A\xF9\x01\0"s,
       }) {
    write_file(path_, saved);
    EXPECT_EQ(read_text_file(path_), "ab\n🦊") << escape_controls(saved);
  }
  write_file(path_, "a\r\n");
  EXPECT_EQ(read_text_file(path_, LineEnds::kKeep), "a\r\n");
}

TEST_F(Files, AnUncommittedWriteLeavesTheOldFileAndNothingElse) {
  write_file(path_, "old");
  AtomicFileWriter(path_).write(std::string(100000, 'x'));
  EXPECT_EQ(read_file(path_), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 1);
}

TEST_F(Files, SmallAndLargeWritesKeepTheirOrderAndMapBack) {
  const std::string large(100000, 'x');
  AtomicFileWriter writer(path_);
  for (const std::string& piece : {"a"s, large, "b"s}) writer.write(piece);
  writer.commit();
  const MappedFile mapped(path_);
  EXPECT_EQ(mapped.text(), "a" + large + "b");
}

TEST_F(Files, FailuresNameTheFileAndTheCause) {
  EXPECT_EQ(error_of([&] { read_file(path_); }), "cannot read " + path_.string() + ": No such file or directory");
  EXPECT_EQ(error_of([&] { MappedFile{folder_}; }), "cannot read " + folder_.string() + ": it is not a regular file");
  EXPECT_EQ(error_of([] { File("/dev/full", O_WRONLY).write("x"); }),
            "cannot write /dev/full: the disk is full; free some space and run again");
}

TEST(Paths, OnlyPlainRelativeNamesStayInside) {
  for (const char* name : {"a", "a/b.gguf", "..a/b.."}) EXPECT_TRUE(stays_inside_folder(name)) << name;
  for (const std::string& name : {""s, "/a"s, ".."s, "a/../../b"s, "a/"s, "..\\b"s, "a\0b"s}) {
    EXPECT_FALSE(stays_inside_folder(name)) << name;
  }
}

TEST(TextEncoding, OtherEncodingsAreRefusedWithTheirLine) {
  EXPECT_EQ(error_of([] { decode_text("ok\ncaf\xE9\n", "f"); }),
            "f: line 2 is not UTF-8 text (byte 0xE9); save the file as UTF-8");
  EXPECT_EQ(error_of([] { decode_text("\xFF\xFE\x3E\xD8", "f"); }), "f: line 1 is not valid UTF-16");
}

TEST(TextEncoding, WideTextWithoutItsMarkIsRefusedAndAStrayNulIsNot) {
  for (const std::string& saved : {"a\0b\0"s, "\0a\0b"s, "a\0\0\0"s, "\x1F\x04\x40\x04 \0\x38\x04\n\0"s}) {
    EXPECT_THAT(error_of([&] { decode_text(saved, "f"); }), testing::HasSubstr("without a byte-order mark"));
  }
  EXPECT_EQ(decode_text("a\0b"s, "f"), "a\0b"s);
}

TEST(TextEncoding, TextThatGrowsMostIsConvertedWhole) {
  EXPECT_EQ(decode_text("\xFF\xFE" + std::string(6000, '\x4E'), "f").size(), 9000U);
  EXPECT_EQ(decode_text("\xFF\xFE", "f"), "");
}

TEST(Base64, ReadsWithOrWithoutPaddingAndLineBreaks) {
  EXPECT_EQ(decode_base64(""), "");
  for (const char* text : {"YWJjAA==", "YWJjAA", "YWJ\r\njAA==\n"}) EXPECT_EQ(decode_base64(text), "abc\0"s) << text;
  EXPECT_EQ(decode_base64("+/8="), "\xFB\xFF");
  for (const char* text : {"YQ==YQ==", "YW Jj", "    YWJj", "YWJj----", "YWJ\xE9"})
    EXPECT_FALSE(decode_base64(text)) << text;
}

TEST(Utf8, EveryScalarRoundTrips) {
  for (char32_t c = 0; c <= 0x110000; ++c) {
    std::string text;
    append_utf8(text, c);
    const bool is_scalar = c < 0xD800 || (c > 0xDFFF && c < 0x110000);
    size_t position = 0;
    if (next_code_point(text, position) != (is_scalar ? c : 0xFFFD) || position != text.size()) FAIL() << uint32_t{c};
  }
}

TEST(Utf8, RepairsAsPythonDoes) {
  EXPECT_EQ(repair_utf8("a\xF0\x9F\xA6z\xC0\x80\xED\xA0\x80"), "a\uFFFDz\uFFFD\uFFFD\uFFFD\uFFFD\uFFFD");
  EXPECT_EQ(repair_utf8("\xE0\xA0.\xE0\x9F.\xF4\x8F.\xF4\x90"), "\uFFFD.\uFFFD\uFFFD.\uFFFD.\uFFFD\uFFFD");
}

TEST(Utf8, AStreamHoldsBackOnlyWhatMayStillBecomeACharacter) {
  Utf8Stream stream;
  EXPECT_EQ(stream.push("a\xF0\x9F\xA6"), "a");
  EXPECT_EQ(stream.push("\x8A"), "🦊");
  EXPECT_EQ(stream.push("\xED\xA0"), "\uFFFD\uFFFD");
  EXPECT_EQ(stream.push("\xE2\x82"), "");
  EXPECT_EQ(stream.finish(), "\uFFFD");
}

TEST(JsonText, KeepsKeyOrderAndTheLastOfARepeatedKey) {
  EXPECT_EQ(dump_json(parse_json(R"({"z": 1, "a": [true, null, -2, 0.5, {}], "z": "é"})", "f")),
            R"({"z":"é","a":[true,null,-2,0.5,{}]})");
  EXPECT_EQ(dump_json(Json("a\xFF")), "\"a\uFFFD\"");
}

TEST(JsonText, ErrorsGiveTheSourceAndPosition) {
  EXPECT_EQ(error_of([] { parse_json("{\n  \"a\": 1,\n  }", "f"); }),
            "f: invalid JSON at line 3, column 3: unexpected '}'; expected string literal");
  EXPECT_EQ(error_of([] { parse_json(std::string_view("[1]\0x", 5), "f"); }),
            "f: invalid JSON at line 1, column 4: unexpected NUL byte");
  EXPECT_EQ(error_of([] { parse_json(std::string(1000000, '['), "f"); }),
            "f: JSON is nested more than 128 levels deep");
}

// With a search for each key, this would run for many minutes.
TEST(JsonText, ReadsAHugeObject) {
  std::string text = "{";
  for (int i = 0; i < 500000; ++i) text += fmt::format("\"token{}\":{},", i, i);
  text.back() = '}';
  EXPECT_EQ(parse_json(text, "f").at("token499999"), 499999);
}

TEST(Log, TextCannotForgeALineOrSteerTheTerminal) {
  EXPECT_EQ(escape_controls("é\nerror: \x1b[2J\xC2\x9B\xFF"), "é\\nerror: \\x1b[2J\\xc2\\x9b\\xff");
}

TEST(Units, SizesReadAndPrint) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(269060552), "257 MiB");
  EXPECT_EQ(parse_bytes("12GB"), 12'000'000'000U);
  EXPECT_EQ(parse_bytes("1.5 kib"), 1536U);
  EXPECT_EQ(parse_bytes("2M"), 2U << 20);
  for (const char* text : {"", "GB", "-1", "1XB", "nan", "1e30"}) EXPECT_THROW(parse_bytes(text), UsageError) << text;
}

TEST(Strings, OnlyNearMissesAreSuggested) {
  const std::vector<std::string> known = {"score", "serve", "tokenize"};
  EXPECT_EQ(did_you_mean("sevre", known), " (did you mean serve?)");
  EXPECT_EQ(did_you_mean("token", known), " (did you mean tokenize?)");
  EXPECT_EQ(did_you_mean("download", known), "");
}

TEST(ParallelFor, VisitsEachIndexOnceAndPassesOnFailures) {
  std::vector<std::atomic<int>> visits(1000);
  parallel_for(
      std::ssize(visits), [&](int64_t index) { ++visits[index]; }, 3);
  EXPECT_EQ(std::count(visits.begin(), visits.end(), 1), std::ssize(visits));
  const auto fail_once = [](int64_t index) {
    if (index == 57) fail("at {}", index);
  };
  EXPECT_EQ(error_of([&] { parallel_for(100, fail_once, 3); }), "at 57");
}

}  // namespace
}  // namespace lockstep
