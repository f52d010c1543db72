// What a row brings besides its token (an embedding, RoPE positions, an adapter), the weights that it meets, and the
// prefix cache's key, which must tell all of them apart.
#include <gmock/gmock.h>

#include <future>

#include "engine/driver.h"
#include "engine/fake_model.h"
#include "engine/random_tokens.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class RowInputs : public testing::Test {
 protected:
  Request request_of(int prompt_tokens, int max_tokens) {
    return {.prompt = random_.draw(prompt_tokens), .max_tokens = max_tokens};
  }
  EmbeddedSpan image(int picture, int first, int height, int width) const {
    return made_up_image(picture, first, height, width, machine_.facts.hidden);
  }

  FakeOptions machine_;
  RandomTokens random_{7, machine_.facts.vocabulary};
};

TEST_F(RowInputs, TextResumesOneAboveAnImagesLargestPositionAlsoInDraftsAndAfterPreemption) {
  Request request = request_of(14, 30);
  request.spans = {image(0, 2, 2, 3), image(1, 9, 1, 2), image(2, 12, 2, 1)};
  request.spans[1].rope_offsets.clear();
  std::vector<RopePosition> expected{{0, 0, 0}, {1, 1, 1}, {2, 2, 2}, {2, 2, 3}, {2, 2, 4}, {2, 3, 2}, {2, 3, 3},
                                     {2, 3, 4}, {5, 5, 5}, {6, 6, 6}, {7, 7, 7}, {8, 8, 8}, {9, 9, 9}, {9, 10, 9}};
  for (int position = 11; position < 11 + 29; ++position) expected.push_back({position, position, position});

  for (const EngineOptions& options : {kNothingShared, {.step_rows = 3}, {.prefix_cache = false, .draft_length = 3}}) {
    FakeModel model(machine_);
    Driver driver(model, options);
    driver.step_until_tokens(driver.add(request), 10);
    driver.scheduler().preempt_youngest();
    driver.finish();
    for (int index = 0; index < length(expected); ++index) {
      EXPECT_EQ(model.rope_positions().at(index), expected[index]) << "at cache index " << index;
    }
    if (options.draft_length > 0) {
      EXPECT_GT(driver.statistics().accepted_draft_tokens, 5);
    }
  }
}

TEST_F(RowInputs, ImagesBehindEqualPlaceholdersShareOnlyTheTextBeforeThem) {
  machine_.facts.has_slots = false;
  FakeModel model(machine_);
  FakeModel idle_model(machine_);
  for (const int first : {0, 64, 70, 127}) {
    Driver driver(model);
    Request request = request_of(300, 5);
    driver.run(request);
    for (const int picture : {0, 1, 2}) {
      request.spans = {image(picture, first, 10, 10)};
      const Completion& seen = driver.run(request);
      EXPECT_EQ(seen.cached_tokens, first);
      EXPECT_EQ(difference(seen, run_alone(idle_model, request)), "");
    }
    for (const int picture : {0, 1, 2}) {
      request.spans = {image(picture, first, 10, 10)};
      EXPECT_EQ(driver.run(request).cached_tokens, 299);
    }
  }
}

TEST_F(RowInputs, ACheckpointBehindOneImageDoesNotServeAnother) {
  // With no pages and a prompt inside the first page's length, only the checkpoint's own key stands between them.
  machine_.facts.has_pages = machine_.facts.has_draft_head = false;
  FakeModel model(machine_);
  FakeModel idle_model(machine_);
  Request request = request_of(40, 1);
  for (const bool hash_is_true : {true, false}) {
    Driver driver(model);
    Request text = request;
    text.prompt = random_.extend(request.prompt, 20);
    text.spans = {image(1, 10, 2, 2)};
    driver.run(text);  // so that the tree matches the whole of the second image's prompt
    request.spans = {image(0, 10, 2, 2)};
    driver.run(request);
    EXPECT_EQ(driver.run(request).cached_tokens, 39);
    request.spans = {image(1, 10, 2, 2)};
    if (!hash_is_true) request.spans[0].hash = image(0, 10, 2, 2).hash;
    const Completion& seen = driver.run(request);
    EXPECT_EQ(seen.cached_tokens, hash_is_true ? 0 : 39);
    EXPECT_EQ(difference(seen, run_alone(idle_model, request)).empty(), hash_is_true);
  }
}

TEST_F(RowInputs, AdaptersShareABatchButNoPrefix) {
  FakeModel model(machine_);
  FakeModel idle_model(machine_);
  Driver driver(model);
  Request request = request_of(300, 20);
  for (int adapter = 0; adapter < 3; ++adapter) {
    request.adapter = fake_adapter(adapter);
    driver.add(request);
  }
  driver.finish();
  EXPECT_EQ(driver.statistics().most_sequences_in_step, 3);
  EXPECT_EQ(driver.statistics().cached_prompt_tokens, 0);
  EXPECT_NE(difference(driver[1], driver[2]), "");
  for (int adapter = 0; adapter < 3; ++adapter) {
    request.adapter = fake_adapter(adapter);
    EXPECT_EQ(difference(driver[adapter], run_alone(idle_model, request)), "");
    EXPECT_EQ(driver.run(request).cached_tokens, 299);
  }
}

TEST_F(RowInputs, NothingThatOldWeightsComputedIsUsedAgain) {
  const Request request = request_of(300, 20);
  FakeModel model(machine_);
  Engine engine(model, {});
  const Completion before = complete(engine, request);
  engine.change_weights([&] { model.options().weights = 1; });
  const Completion after = complete(engine, request);
  EXPECT_EQ(after.cached_tokens, 0);
  EXPECT_NE(difference(after, before), "");
  FakeModel fresh({.weights = 1});
  EXPECT_EQ(difference(after, run_alone(fresh, request)), "");
  EXPECT_EQ(complete(engine, request).cached_tokens, 299);
}

TEST_F(RowInputs, AReplyThatSpansAChangeOfWeightsGoesOnFromItsTokens) {
  const Request request = request_of(100, 40);
  for (const bool told : {true, false}) {
    FakeModel model(machine_);
    Driver driver(model, {.speculation = Speculation::kOff});
    driver.step_until_tokens(driver.add(request), 10);
    const auto change = [&] { model.options().weights = 1; };
    told ? driver.scheduler().change_weights(change) : change();
    driver.scheduler().settle();
    const std::vector<TokenId> early = ids_of(driver[0].replies[0]);
    driver.finish();
    const Completion rest =
        run_alone(model, {.prompt = joined(request.prompt, early), .max_tokens = 40 - length(early)});
    EXPECT_EQ(ids_of(driver[0].replies[0]) == joined(early, ids_of(rest.replies[0])), told);
  }
}

TEST_F(RowInputs, AChangeOfWeightsThatThrowsReachesItsCallerAndLosesNoRequest) {
  FakeModel model(machine_);
  FakeModel idle_model(machine_);
  const Request request = request_of(100, 400);
  Engine engine(model, {});
  auto reply = std::async(std::launch::async, [&] { return complete(engine, request); });
  for (int attempt = 0; attempt < 5; ++attempt) {
    EXPECT_THAT([&] { engine.change_weights([] { fail("a bad update"); }); }, ThrowsMessage<Error>("a bad update"));
  }
  EXPECT_EQ(difference(reply.get(), run_alone(idle_model, request)), "");
}

TEST_F(RowInputs, TheHiddenStateIsThatOfTheLastPromptTokenHoweverItWasReached) {
  FakeModel model(machine_);
  Request request = request_of(200, 0);
  request.keep_hidden = true;
  const std::vector<float> alone = run_alone(model, request).hidden;
  ASSERT_EQ(length(alone), machine_.facts.hidden);
  Request shorter = request;
  shorter.prompt.pop_back();
  EXPECT_NE(run_alone(model, shorter).hidden, alone);

  Driver driver(model, {.step_rows = 32, .speculation = Speculation::kOff});
  Request constrained = request_of(5, 100);
  constrained.make_constraint = alternating_parity(machine_.facts.vocabulary, 100);
  driver.add(constrained);
  request.max_tokens = 10;
  request.choices = 2;
  const int id = driver.add(request);
  driver.step_until_tokens(id, 3);
  driver.scheduler().preempt_youngest();
  driver.scheduler().preempt_youngest();
  driver.finish();
  EXPECT_GT(driver.statistics().steps_sampled_apart, 0);
  EXPECT_EQ(driver[id].hidden, alone);
  EXPECT_THAT(driver[0].hidden, testing::IsEmpty());
  const Completion& cached = driver.run(request);
  EXPECT_EQ(cached.cached_tokens, 199);
  EXPECT_EQ(cached.hidden, alone);
}

TEST_F(RowInputs, WhatCannotBeComputedIsRefusedByName) {
  FakeModel model(machine_);
  const auto expect_refusal = [&](const char* cause, const std::function<void(Request&)>& spoil) {
    Request request = request_of(20, 1);
    request.spans = {image(0, 4, 2, 2), image(1, 16, 2, 2)};
    Driver driver(model);
    driver.run(request);
    spoil(request);
    EXPECT_THAT([&] { driver.add(request); }, ThrowsMessage<UsageError>(HasSubstr(cause)));
  };
  expect_refusal("first token must be between 8 and 19, not 7", [](Request& request) { request.spans[1].first = 7; });
  expect_refusal("rows must be between 1 and 3, not 4", [](Request& request) { request.spans[1].first = 17; });
  expect_refusal("no hash", [](Request& request) { request.spans[0].hash.clear(); });
  expect_refusal("needs 4 values", [](Request& request) { request.spans[0].embeddings = nullptr; });
  expect_refusal("of 3 rows needs 4 values", [](Request& request) { request.spans[0].rows = 3; });
  expect_refusal("has 3 RoPE offsets", [](Request& request) { request.spans[0].rope_offsets.pop_back(); });
  expect_refusal("between 0 and 3, not 4", [](Request& request) { request.spans[0].rope_offsets[1][2] = 4; });
}

}  // namespace
}  // namespace lockstep
