#include "base/field.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <nlohmann/json.hpp>

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Field file_of(std::string_view text) { return {parse_json(text, "f"), "f"}; }

// The parameter that an action's refusal names, and its message.
std::string refusal_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const InvalidField& error) {
    return error.field + " | " + error.what();
  } catch (const Error& error) {
    return error.what();
  }
  return "none";
}

TEST(Field, ARequestsMistakeNamesItsPathAndNeverQuotesTheValue) {
  const Json json = parse_json(R"({"messages": [{"role": 7}], "n": null})", "");
  const Field body(json);
  EXPECT_EQ(refusal_of([&] { body["messages"].items()[0]["role"].string(); }),
            "messages[0].role | messages[0].role must be a string");
  EXPECT_EQ(refusal_of([&] { body["a"]["b"].string(); }), "a.b | a.b is required and must be a string");
  EXPECT_EQ(refusal_of([&] { body["messages"]["role"]; }), "messages | messages must be an object");
  EXPECT_EQ(body["n"].count_or(3), 3);
}

TEST(Field, AFilesMistakeNamesTheFileThePathAndTheValue) {
  const Field file = file_of(R"({"rope": {"factor": -2}, "heads": 1.5, "layers": 9})");
  EXPECT_EQ(refusal_of([&] { file["rope"]["factor"].positive(); }), R"(f: "rope.factor" must be above zero, not -2)");
  EXPECT_EQ(refusal_of([&] { file["heads"].count(8); }), R"(f: "heads" must be a 32-bit integer, not 1.5)");
  EXPECT_EQ(refusal_of([&] { file["layers"].count(8); }), R"(f: "layers" must be from 1 to 8, not 9)");
  EXPECT_EQ(refusal_of([&] { file["width"].count(8); }), R"(f: "width" is missing and must be an integer)");
  EXPECT_EQ(refusal_of([&] { file["width"].count(8, 0); }), R"(f: "width" must be from 1 to 8, not 0)");
  EXPECT_EQ(refusal_of([&] { file.refuse("{} is too many", 9); }), "f: 9 is too many");
}

TEST(Field, OnlyKeysThatWereReadOrIgnoredPass) {
  const Field file = file_of(R"({"a": 1, "inner": {"b": true, "c": 2}, "x_version": 3, "unset": null, "none": []})");
  const auto check = [&] { file.refuse_unknown_keys(); };
  EXPECT_TRUE(file.has("a"));
  EXPECT_THAT(check, ThrowsMessage<Error>(HasSubstr(R"("a" (1) is not a supported setting)")));
  EXPECT_THAT(file["a"].integers(), ElementsAre(1));
  EXPECT_TRUE(file["inner"]["b"].boolean_or(false));
  file.ignore({"*_version", "inner"});
  EXPECT_THAT(check, ThrowsMessage<Error>(HasSubstr(R"("inner.c")")));
  file["inner"]["c"].expect("2");
  EXPECT_EQ(refusal_of(check), "none");
}

TEST(Field, AliasesMustAgreeAndAllBecomeKnown) {
  const Field file = file_of(R"({"a": 4, "b": 4.0, "c": 5})");
  EXPECT_EQ(file.first_of({"z", "a", "b"}).integer_or(0), 4);
  EXPECT_TRUE(file["b"].is_known());
  EXPECT_THAT(refusal_of([&] { file.first_of({"a", "c"}); }), HasSubstr("disagree"));
}

TEST(Field, APartKeepsItsFileAlive) {
  const Field part = file_of(R"({"inner": {"name": "a text too long to be stored in place"}})")["inner"];
  EXPECT_EQ(part["name"].string(), "a text too long to be stored in place");
}

}  // namespace
}  // namespace lockstep
