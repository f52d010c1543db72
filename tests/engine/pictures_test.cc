// Spans whose embeddings come from the image encoder.
#include <gmock/gmock.h>

#include "engine/driver.h"
#include "engine/fake_model.h"
#include "engine/random_tokens.h"

namespace lockstep {
namespace {

class Pictures : public testing::Test {
 protected:
  Request request_of(int tokens, std::vector<EmbeddedSpan> spans, int reply = 3) {
    return {.prompt = random_.draw(tokens), .max_tokens = reply, .spans = std::move(spans)};
  }
  std::string against_alone(const Completion& seen, const Request& request) {
    FakeModel idle(model_.options());
    return difference(seen, run_alone(idle, request));
  }

  FakeModel model_;
  RandomTokens random_{1, model_.facts().vocabulary};
};

TEST_F(Pictures, OneIsEncodedOnceWhereverItStands) {
  Driver driver(model_);
  const Request first = request_of(200, {fake_picture(1, 10, 50, false), fake_picture(1, 100, 50, false)});
  EXPECT_EQ(against_alone(driver.run(first), first), "");
  const Request elsewhere = request_of(90, {fake_picture(1, 33, 50, false)});
  EXPECT_EQ(against_alone(driver.run(elsewhere), elsewhere), "");
  EXPECT_EQ(driver.statistics().encoded_pictures, 1);
  driver.run(request_of(90, {fake_picture(2, 33, 50, false)}));
  EXPECT_EQ(driver.statistics().encoded_pictures, 2);
}

TEST_F(Pictures, AnotherSaltOtherWeightsOrNoCacheEncodeItAgain) {
  Request request = request_of(90, {fake_picture(1, 33, 50, false)});
  Driver driver(model_);
  driver.run(request);
  request.cache_salt = "other";
  driver.run(request);
  driver.scheduler().change_weights([&] { ++model_.options().weights; });
  EXPECT_EQ(against_alone(driver.run(request), request), "");
  EXPECT_EQ(driver.statistics().encoded_pictures, 3);

  FakeModel other;
  Driver forgetful(other, kNothingShared);
  for (int turn = 0; turn < 2; ++turn) forgetful.run(request);
  EXPECT_EQ(forgetful.statistics().encoded_pictures, 2);
}

TEST_F(Pictures, RepliesGoOnBetweenTheStagesOfTheEncoder) {
  model_.encoder().stage_rows = 1e6;
  Driver driver(model_, {.speculation = Speculation::kOff, .overlap_steps = false});
  const int reply = driver.add(request_of(5, {}, 100));
  driver.step_until_tokens(reply, 1);
  driver.add(request_of(90, {fake_picture(1, 0, 50, false)}));
  for (int stage = 1; stage <= FakeEncoder::kStages; ++stage) {
    driver.step();
    EXPECT_EQ(driver.tokens_of(reply), 1 + stage);
    EXPECT_EQ(driver.statistics().encoded_pictures, stage / FakeEncoder::kStages);
  }
}

TEST_F(Pictures, ManyInOnePromptDoNotHoldUpAnothersOne) {
  model_.encoder().stage_rows = 1e6;
  Driver driver(model_);
  std::vector<EmbeddedSpan> many;
  for (int index = 0; index < 20; ++index) many.push_back(fake_picture(index, 5 * index, 4, false));
  driver.add(request_of(110, many));
  driver.step_until_tokens(driver.add(request_of(20, {fake_picture(50, 2, 9, false)})), 1);
  EXPECT_LE(driver.statistics().encoded_pictures, 3);
}

// The fake model refuses a step that ends inside such a span.
TEST_F(Pictures, ATwoWaySpanThatFillsAStepGetsOneBesideRunningReplies) {
  const int rows = model_.facts().max_step_rows;
  Driver driver(model_, {.step_rows = 16});
  const Request chatty = request_of(5, {}, 400);
  const int reply = driver.add(chatty);
  driver.step_until_tokens(reply, 1);
  const Request request = request_of(rows + 20, {fake_picture(1, 7, rows, true)});
  const int id = driver.add(request);
  driver.step_until_tokens(id, 1);
  EXPECT_FALSE(driver.ended(reply));
  driver.finish();
  EXPECT_EQ(driver.statistics().most_rows_in_step, rows);
  EXPECT_EQ(against_alone(driver[id], request), "");
  EXPECT_EQ(against_alone(driver[reply], chatty), "");
  EXPECT_THAT([&] { driver.add(request_of(rows + 20, {fake_picture(1, 7, rows + 1, true)})); },
              testing::ThrowsMessage<UsageError>(testing::HasSubstr("two-way span")));
}

}  // namespace
}  // namespace lockstep
