#include "library/c_interface.h"

#include <cstdlib>
#include <iterator>
#include <stdexcept>
#include <string>

#include "generate/options.h"

namespace lockstep {
namespace {

thread_local std::string last_error;

}  // namespace

void set_last_error(const char* message) { last_error = message; }

}  // namespace lockstep

using lockstep::guarded;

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
    job->result = nullptr;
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
    job->result = &job->job.result();
    job->result_view = job->views.emplace().view(*job->result);
    *result = &job->result_view;
    return LOCKSTEP_OK;
  });
}

lockstep_status lockstep_details_of(lockstep_job* job, int output, const lockstep_details** details) {
  return guarded({job, details}, [&] {
    const lockstep::JobResult* result = job->result;
    if (result != nullptr && output == LOCKSTEP_PROMPT) {
      *details = job->views->details(result->prompt);
    } else if (result != nullptr && output >= 0 && output < std::ssize(result->outputs)) {
      *details = job->views->details(result->outputs[output]);
    } else if (result == nullptr && job->piece && output == 0) {
      *details = job->views->details(*job->piece);
    } else {
      throw std::invalid_argument("what the job last returned has no output " + std::to_string(output));
    }
    return LOCKSTEP_OK;
  });
}

lockstep_status lockstep_prompt(const lockstep_job* job, lockstep_ids* prompt, uint64_t* seed) {
  return guarded({job, prompt, seed}, [&] {
    *prompt = {job->job.prompt().data(), job->job.prompt().size()};
    *seed = job->job.seed();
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
