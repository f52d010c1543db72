// The C++ library's typed calls against the same requests in JSON, which is what Python sends.
#include <gmock/gmock.h>

#include <future>
#include <memory>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "lockstep/llm.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

const Llm& llm() {
  static const Llm loaded("tests/fixtures/models/qwen3.5-trained", {.device = "cpu", .threads = 1, .context = 256});
  return loaded;
}

auto summary(const std::vector<ScoredToken>& tokens, size_t first = 0) {
  std::vector<std::tuple<int32_t, float, size_t>> all;
  for (size_t i = first; i < tokens.size(); ++i)
    all.emplace_back(tokens[i].id, tokens[i].logprob, tokens[i].top.size());
  return all;
}

auto summary(Job job) {
  std::vector<std::tuple<std::string, std::string, decltype(summary(std::vector<ScoredToken>()))>> all;
  for (const Output& each : job.result().outputs) all.emplace_back(each.text, each.finish_reason, summary(each.tokens));
  return all;
}

TEST(TypedCalls, ChooseAnAdapterByName) {
  const Llm tuned("tests/fixtures/models/llama", {.device = "cpu", .threads = 1, .context = 256, .enable_lora = true});
  tuned.load_lora("mine", "tests/fixtures/adapters/llama");
  const std::vector<int32_t> prompt{5, 6, 7};
  const auto reply = summary(tuned.generate(prompt, {.seed = 3, .lora = "mine"}));
  EXPECT_EQ(reply, summary(tuned.submit(R"({"model": "mine", "prompt": [5, 6, 7], "seed": 3})")));
  EXPECT_NE(reply, summary(tuned.generate(prompt, {.seed = 3})));
  EXPECT_NE(summary(tuned.score(prompt, 0, "mine"), 1), summary(tuned.score(prompt), 1));
  EXPECT_NE(tuned.fingerprint("mine"), tuned.fingerprint());

  Job running = tuned.generate(prompt, {.seed = 3, .lora = "mine"});
  tuned.unload_lora("mine");
  EXPECT_EQ(summary(std::move(running)), reply);
  const auto refused = ThrowsMessage<std::invalid_argument>(HasSubstr("mine"));
  EXPECT_THAT([&] { tuned.generate(prompt, {.lora = "mine"}); }, refused);
  EXPECT_THAT([&] { tuned.submit(R"({"model": "mine", "prompt": [5]})"); }, refused);
  EXPECT_THAT([&] { llm().generate(prompt, {.lora = "mine"}); }, refused);
}

TEST(TypedCalls, GiveWhatTheirJsonGives) {
  EXPECT_EQ(summary(llm().generate("The otter", {.seed = 3, .choices = 2, .top_logprobs = 2})),
            summary(llm().submit(R"({"prompt": "The otter", "seed": 3, "n": 2, "logprobs": 2})")));
  EXPECT_EQ(summary(llm().generate("", {.seed = 3, .stop = {"e"}})),
            summary(llm().submit(R"({"prompt": "", "seed": 3, "stop": "e"})")));
  EXPECT_EQ(summary(llm().chat({{"user", "Hi"}}, {.max_tokens = 9, .seed = 3, .json_schema = R"({"type": "array"})"})),
            summary(llm().submit(R"({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "seed": 3,
                "response_format": {"type": "json_schema", "schema": {"type": "array"}}})")));
  for (const auto& [sampling, constraint] :
       {std::pair(Sampling{.json_object = true}, R"("json_object": true)"),
        {{.json_schema = R"({"type": "object", "properties": {"a": false}})", .strict = true},
         R"("json": {"type": "object", "properties": {"a": false}}, "disable_additional_properties": true)"},
        {{.regex = "[0-9]+"}, R"("regex": "[0-9]+")"},
        {{.choice = {"yes", "no"}}, R"("choice": ["yes", "no"])"},
        {{.grammar = "root ::= [x-z]"}, R"("grammar": "root ::= [x-z]")"}}) {
    Sampling seeded = sampling;
    seeded.seed = 3;
    EXPECT_EQ(summary(llm().generate("a", seeded)),
              summary(llm().submit(std::string(R"({"prompt": "a", "seed": 3, "structured_outputs": {)") + constraint +
                                   "}}")));
  }
  Job scored = llm().submit(R"({"prompt": [5, 6, 7], "max_tokens": 0, "echo": true, "logprobs": 1})");
  EXPECT_EQ(summary(llm().score({5, 6, 7}, 1), 1), summary(scored.result().prompt, 1));
  EXPECT_NE(summary(llm().generate("The otter", {.seed = 3})), summary(llm().generate("The owl", {.seed = 3})));
}

TEST(TypedCalls, HaveTokenRulesAndRanks) {
  const int32_t a = llm().tokenize("a", false).front();
  const int32_t b = llm().tokenize("b", false).front();
  Job typed = llm().generate("The otter", {.seed = 3,
                                           .top_logprobs = 1,
                                           .min_tokens = 4,
                                           .stop_token_ids = {b},
                                           .allowed_token_ids = std::vector{a, b},
                                           .include_stop_str_in_output = true,
                                           .prompt_logprobs = 2});
  const JobResult& result = typed.result();
  const Output& output = result.outputs.front();
  EXPECT_THAT(output.text, testing::MatchesRegex("aaaa+b"));
  EXPECT_EQ(output.stop_token, b);
  EXPECT_GT(output.tokens.front().rank, 1);
  EXPECT_GT(result.prompt.back().rank, 0);
  EXPECT_EQ(result.prompt.back().top.size(), 2);
  EXPECT_EQ(typed.prompt(), llm().tokenize("The otter"));
}

TEST(TypedCalls, AJobNotifiesOnceOfItsEnd) {
  Job job = llm().generate("The otter", {.seed = 3});
  const auto ended = std::make_shared<std::promise<void>>();
  job.notify_result([ended] { ended->set_value(); });
  ended->get_future().wait();
  EXPECT_TRUE(job.wait_for_result({}));
  int calls = 0;
  job.notify_next([&] { ++calls; });
  while (job.next()) {
  }
  EXPECT_EQ(calls, 1);
}

TEST(TypedCalls, AMistakeIsAnInvalidArgumentThatNamesIt) {
  const auto names = [](const char* cause) { return ThrowsMessage<std::invalid_argument>(HasSubstr(cause)); };
  EXPECT_THAT([] { llm().chat({{"wizard", "Hi"}}); }, names("messages[0].role"));
  EXPECT_THAT([] { llm().chat({}); }, names("at least one message"));
  EXPECT_THAT([] { llm().generate(std::vector{1'000'000}); }, names("1000000"));
  EXPECT_THAT([] { llm().generate(std::vector(300, 5)); }, names("256"));
  EXPECT_THAT([] { llm().generate("a", {.top_k = -2}); }, names("top_k"));
  EXPECT_THAT([] { llm().generate("a", {.choices = 0}); }, names("n must"));
  EXPECT_THAT([] { llm().generate("a", {.json_schema = "[]"}); }, names("json_schema"));
  EXPECT_THAT([] { llm().generate("a", {.json_object = true, .regex = "a"}); }, names("only one"));
}

TEST(TypedCalls, EmbedClassifyAndRerankAsTheirJsonDoes) {
  const auto load = [](const std::string& name) {
    return Llm("tests/fixtures/pooling/" + name, {.device = "cpu", .threads = 1, .context = 512});
  };
  const auto pooled = [](const Llm& model, const char* task, const char* body) {
    return model.submit_pooling(task, body).result().pooled;
  };
  const Llm embedding = load("embedding");
  const auto vectors = embedding.embed({"owl", "a fox"}, 8);
  ASSERT_THAT(vectors, testing::ElementsAre(testing::SizeIs(8), testing::SizeIs(8)));
  EXPECT_EQ(vectors, pooled(embedding, "embed", R"({"input": ["owl", "a fox"], "dimensions": 8})"));
  EXPECT_THAT([&] { embedding.embed({"owl"}, 65); }, ThrowsMessage<std::invalid_argument>(HasSubstr("dimensions")));

  const Llm classifier = load("classifier");
  EXPECT_THAT(classifier.labels(), testing::ElementsAre("calm", "tense", "sad"));
  EXPECT_EQ(classifier.classify({"owl"}, false),
            pooled(classifier, "classify", R"({"input": "owl", "use_activation": false})"));

  const Llm reranker = load("reranker");
  const auto scores = pooled(reranker, "rerank", R"({"query": "q", "documents": ["a", "b"], "instruction": "i"})");
  EXPECT_THAT(reranker.rerank("q", {"a", "b"}, "i"), testing::ElementsAre(scores.at(0).at(0), scores.at(1).at(0)));
}

}  // namespace
}  // namespace lockstep
