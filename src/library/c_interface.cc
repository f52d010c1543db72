#include "library/c_interface.h"

#include <cstdlib>
#include <deque>
#include <stdexcept>

#include "generate/options.h"

namespace lockstep {
namespace {

thread_local std::string last_error;

// Owns the arrays that C structures point to. Their strings stay in the C++ objects.
class CViews {
 public:
  lockstep_result view(const JobResult& result) {
    return {.prompt = view_all(result.prompt, tokens_),
            .prompt_count = result.prompt.size(),
            .outputs = view_all(result.outputs, outputs_),
            .output_count = result.outputs.size(),
            .cached_tokens = result.cached_tokens,
            .seed = result.seed};
  }

  lockstep_output view(const Output& output) {
    return {.choice = output.choice,
            .text = view(output.text),
            .reasoning = view(output.reasoning),
            .tool_calls = view_all(output.tool_calls, calls_),
            .tool_call_count = output.tool_calls.size(),
            .tokens = view_all(output.tokens, tokens_),
            .token_count = output.tokens.size(),
            .finish_reason = view(output.finish_reason),
            .stop_string = view(output.stop_string)};
  }

 private:
  template <class View>
  using Arrays = std::deque<std::vector<View>>;

  static lockstep_text view(const std::string& text) { return {text.c_str(), text.size()}; }
  static lockstep_candidate view(Candidate candidate) { return {candidate.id, candidate.logprob}; }
  static lockstep_tool_call view(const FunctionCall& call) {
    return {call.index, view(call.name), view(call.arguments)};
  }
  lockstep_token view(const ScoredToken& token) {
    return {token.id, token.logprob, view_all(token.top, candidates_), token.top.size()};
  }

  template <class Item, class View>
  const View* view_all(const std::vector<Item>& items, Arrays<View>& arrays) {
    if (items.empty()) return nullptr;
    std::vector<View>& array = arrays.emplace_back();
    for (const Item& item : items) array.push_back(view(item));
    return array.data();
  }

  Arrays<lockstep_candidate> candidates_;
  Arrays<lockstep_token> tokens_;
  Arrays<lockstep_tool_call> calls_;
  Arrays<lockstep_output> outputs_;
};

}  // namespace

void set_last_error(const char* message) { last_error = message; }

}  // namespace lockstep

using lockstep::guarded;

struct lockstep_job {
  lockstep::Job job;
  std::optional<lockstep::Output> piece;
  std::optional<lockstep::CViews> views;
  lockstep_output piece_view;
  lockstep_result result_view;
};

const char* lockstep_version(void) { return lockstep::version(); }

const char* lockstep_last_error(void) { return lockstep::last_error.c_str(); }

void lockstep_set_quiet(int quiet) { lockstep::set_quiet(quiet != 0); }

lockstep_status lockstep_open(const char* model, const char* options, lockstep_llm** llm) {
  return guarded({model, llm}, [&] {
    *llm = nullptr;
    *llm = new lockstep_llm{lockstep::Llm(model, lockstep::parse_llm_options(options == nullptr ? "{}" : options))};
    return LOCKSTEP_OK;
  });
}

void lockstep_close(lockstep_llm* llm) { delete llm; }

int lockstep_context(const lockstep_llm* llm) { return llm->llm.context(); }

const char* lockstep_fingerprint(const lockstep_llm* llm) { return llm->llm.fingerprint().c_str(); }

lockstep_status lockstep_submit(const lockstep_llm* llm, const char* request, lockstep_job** job) {
  return guarded({llm, request, job}, [&] {
    *job = nullptr;
    *job = new lockstep_job{.job = llm->llm.submit(request)};
    return LOCKSTEP_OK;
  });
}

lockstep_status lockstep_next(lockstep_job* job, int timeout_ms, const lockstep_output** piece) {
  return guarded({job, piece}, [&] {
    if (timeout_ms >= 0 && !job->job.wait_for_next(std::chrono::milliseconds(timeout_ms))) return LOCKSTEP_TIMEOUT;
    job->piece = job->job.next();
    if (!job->piece) return LOCKSTEP_END;
    job->piece_view = job->views.emplace().view(*job->piece);
    *piece = &job->piece_view;
    return LOCKSTEP_OK;
  });
}

lockstep_status lockstep_wait(lockstep_job* job, int timeout_ms, const lockstep_result** result) {
  return guarded({job, result}, [&] {
    if (timeout_ms >= 0 && !job->job.wait_for_result(std::chrono::milliseconds(timeout_ms))) return LOCKSTEP_TIMEOUT;
    job->result_view = job->views.emplace().view(job->job.result());
    *result = &job->result_view;
    return LOCKSTEP_OK;
  });
}

void lockstep_job_free(lockstep_job* job) { delete job; }

lockstep_status lockstep_tokenize(const lockstep_llm* llm, const char* text, size_t size, int add_special,
                                  int32_t** tokens, size_t* count) {
  return guarded({llm, text, tokens, count}, [&] {
    const std::vector<int32_t> ids = llm->llm.tokenize({text, size}, add_special != 0);
    *tokens = lockstep::copy_for_c(ids);
    *count = ids.size();
    return LOCKSTEP_OK;
  });
}

lockstep_status lockstep_detokenize(const lockstep_llm* llm, const int32_t* tokens, size_t count, char** text,
                                    size_t* size) {
  return guarded({llm, tokens, text, size}, [&] {
    const std::string decoded = llm->llm.detokenize({tokens, tokens + count});
    *text = lockstep::copy_for_c(decoded);
    *size = decoded.size();
    return LOCKSTEP_OK;
  });
}

void lockstep_free(void* memory) { std::free(memory); }
