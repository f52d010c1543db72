// Embeddings, classes and relevance, in C++ and in C.
#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "generate/pooling.h"
#include "library/c_interface.h"
#include "library/job.h"
#include "library/state.h"
#include "protocols/pooling/pooling_call.h"

namespace lockstep {
namespace {

Job start(const std::shared_ptr<Llm::State>& llm, const GenerationRequest& request, const PoolingOutput& output) {
  const auto pool = [&model = llm->served, output](const Transcript& transcript) {
    return pooled_values(model, output, transcript);
  };
  return start_job(llm->generator, {}, prepare(llm->served, request), llm, pool);
}

std::vector<std::vector<float>> run(const std::shared_ptr<Llm::State>& llm, PoolingRequest request,
                                    const std::vector<std::string>& texts) {
  if (texts.empty()) return {};
  auto& prompts = request.input.emplace<std::vector<Prompt>>();
  for (const std::string& text : texts) prompts.emplace_back(TextPrompt{text});
  Job job = with_public_errors([&] { return start(llm, pooling_generation(llm->served, request), request.output); });
  return job.result().pooled;
}

PoolingTask task_named(std::string_view name) {
  if (name == "embed") return PoolingTask::kEmbed;
  if (name == "classify") return PoolingTask::kClassify;
  if (name != "rerank") fail<UsageError>("the task must be embed, classify or rerank");
  return PoolingTask::kRerank;
}

}  // namespace

std::vector<std::vector<float>> Llm::embed(const std::vector<std::string>& texts, int dimensions) const {
  return run(state_, {.output = {.task = PoolingTask::kEmbed, .dimensions = dimensions}}, texts);
}

std::vector<std::vector<float>> Llm::classify(const std::vector<std::string>& texts, bool use_activation) const {
  return run(state_, {.output = {.task = PoolingTask::kClassify, .use_activation = use_activation}}, texts);
}

std::vector<float> Llm::rerank(std::string_view query, const std::vector<std::string>& documents,
                               std::optional<std::string> instruction) const {
  const PoolingRequest request{
      .output = {.task = PoolingTask::kRerank}, .query = std::string(query), .instruction = std::move(instruction)};
  std::vector<float> scores;
  for (const std::vector<float>& score : run(state_, request, documents)) scores.push_back(score[0]);
  return scores;
}

Job Llm::submit_pooling(std::string_view task, std::string_view request) const {
  const Json body = parse_request(request);
  return with_public_errors([&] {
    const PoolingCall call =
        read_pooling_call({state_->served, Field(body), {.created = std::time(nullptr)}}, task_named(task));
    return start(state_, call.request, call.output);
  });
}

const std::vector<std::string>& Llm::labels() const { return state_->served.pooling.labels; }

}  // namespace lockstep

lockstep_status lockstep_submit_pooling(const lockstep_llm* llm, const char* task, const char* request,
                                        lockstep_job** job) {
  return lockstep::guarded({llm, task, request, job}, [&] {
    *job = nullptr;
    *job = new lockstep_job{.job = llm->llm.submit_pooling(task, request)};
    return LOCKSTEP_OK;
  });
}

lockstep_status lockstep_pooled(lockstep_job* job, size_t index, const float** values, size_t* count) {
  return lockstep::guarded({job, values, count}, [&] {
    const std::vector<std::vector<float>>& pooled = job->job.result().pooled;
    if (index >= pooled.size()) return LOCKSTEP_END;
    *values = pooled[index].data();
    *count = pooled[index].size();
    return LOCKSTEP_OK;
  });
}
