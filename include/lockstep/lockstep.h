// Lockstep's C interface. docs/reference/libraries.md is its manual. Strings are UTF-8 and end with a zero byte.
#ifndef LOCKSTEP_LOCKSTEP_H_
#define LOCKSTEP_LOCKSTEP_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

// Any number of threads may use one model. One thread at a time may use a job.
typedef struct lockstep_llm lockstep_llm;
typedef struct lockstep_job lockstep_job;
typedef struct lockstep_watcher lockstep_watcher;

// After a negative status, lockstep_last_error() names the cause.
typedef enum lockstep_status {
  LOCKSTEP_FAILED = -2,
  LOCKSTEP_INVALID = -1,  // a malformed option or request, or a prompt that is too long
  LOCKSTEP_OK = 0,
  LOCKSTEP_TIMEOUT = 1,  // nothing yet; call again
  LOCKSTEP_END = 2,      // all of the stream has been read
} lockstep_status;

// Generated text may hold zero bytes, so it comes with its size.
typedef struct lockstep_text {
  const char* data;
  size_t size;
} lockstep_text;

typedef struct lockstep_candidate {
  int32_t id;
  float logprob;
} lockstep_candidate;

typedef struct lockstep_token {
  int32_t id;
  float logprob;                  // NaN in a prompt that was not scored, and for a prompt's first token
  const lockstep_candidate* top;  // best first
  size_t top_count;
} lockstep_token;

typedef struct lockstep_tool_call {
  int index;
  lockstep_text name;       // in a stream, only a call's first piece has it
  lockstep_text arguments;  // JSON
} lockstep_tool_call;

// One choice's whole reply, or what a stream adds to it.
typedef struct lockstep_output {
  int choice;
  lockstep_text text;
  lockstep_text reasoning;
  const lockstep_tool_call* tool_calls;
  size_t tool_call_count;
  const lockstep_token* tokens;
  size_t token_count;
  lockstep_text finish_reason;  // stop, length or tool_calls; empty while more will follow
  lockstep_text stop_string;    // the one that ended the reply, if any did
} lockstep_output;

typedef struct lockstep_result {
  const lockstep_token* prompt;
  size_t prompt_count;
  const lockstep_output* outputs;  // one per choice
  size_t output_count;
  int cached_tokens;
  uint64_t seed;
} lockstep_result;

typedef struct lockstep_ids {
  const int32_t* data;
  size_t count;
} lockstep_ids;

// The tokens of a reply from `start` up to `end`, and the weights that wrote them.
typedef struct lockstep_weight_span {
  lockstep_text version;
  int start;
  int end;
  lockstep_text fingerprint;
} lockstep_weight_span;

// More about one output, or about the prompt. The structures above lie in arrays and so never grow; this one grows at
// its end.
typedef struct lockstep_details {
  const int32_t* ranks;                // of each token, from 1, if the request asks for logprobs; else zeros
  const lockstep_ids* sampling_masks;  // of each token: with return_sampling_mask, those that it was drawn from
  int32_t stop_token;                  // the one of stop_token_ids that ended the reply, or -1
  int experts;                         // in each layer that has any
  // With enable_return_routed_experts, once the choice has ended: [routed_tokens, routed_layers, routed_per_layer].
  const uint16_t* routed_experts;
  size_t routed_tokens;
  size_t routed_layers;
  size_t routed_per_layer;
  const lockstep_weight_span* weight_versions;  // once the choice has ended
  size_t weight_version_count;
} lockstep_details;

enum { LOCKSTEP_PROMPT = -1 };

const char* lockstep_version(void);

// The calling thread's latest error. Valid until its next one.
const char* lockstep_last_error(void);

// Turns progress and notes on stderr off or on, for the whole process. Warnings stay.
void lockstep_set_quiet(int quiet);

// `model` is a GGUF file, a Hugging Face folder or owner/repo[:quant] on the hub. `options` is NULL or a JSON
// object with fields of LlmOptions in llm.h, such as {"device": "cpu", "context": 4096}.
lockstep_status lockstep_open(const char* model, const char* options, lockstep_llm** llm);
// The model stays loaded until its jobs have been freed too. NULL is ignored.
void lockstep_close(lockstep_llm* llm);

int lockstep_context(const lockstep_llm* llm);
// Under equal fingerprints, a seeded request that fits the context gets the same reply.
// Valid until the model is closed.
const char* lockstep_fingerprint(const lockstep_llm* llm);

// As NamedTensor in llm.h.
typedef struct lockstep_tensor {
  const char* name;
  const char* dtype;
  const int64_t* shape;
  size_t rank;
  const void* data;
  int gpu;
} lockstep_tensor;

// As the methods of Llm in llm.h. NULL stands for the default of a `version`, a `mode` or a `tag`.
lockstep_status lockstep_update_weights(const lockstep_llm* llm, const char* path, const char* version);
lockstep_status lockstep_update_tensors(const lockstep_llm* llm, const lockstep_tensor* tensors, size_t count,
                                        const char* version);
lockstep_status lockstep_reload_weights(const lockstep_llm* llm);
const char* lockstep_weight_version(const lockstep_llm* llm);
lockstep_status lockstep_set_weight_version(const lockstep_llm* llm, const char* version);
lockstep_status lockstep_pause(const lockstep_llm* llm, const char* mode);
void lockstep_resume(const lockstep_llm* llm);
int lockstep_is_paused(const lockstep_llm* llm);
lockstep_status lockstep_reset_prefix_cache(const lockstep_llm* llm);
lockstep_status lockstep_sleep(const lockstep_llm* llm, int level, const char* mode);
lockstep_status lockstep_wake_up(const lockstep_llm* llm, const char* tag);
int lockstep_is_sleeping(const lockstep_llm* llm);

// With the option enable_lora: reads a PEFT folder, which a request's `model` then chooses by name. Running jobs keep
// the adapter that they began with, whatever becomes of its name.
lockstep_status lockstep_load_lora(const lockstep_llm* llm, const char* name, const char* folder, int replace);
lockstep_status lockstep_unload_lora(const lockstep_llm* llm, const char* name);
// Of the model with that adapter. Release `*text` with lockstep_free().
lockstep_status lockstep_lora_fingerprint(const lockstep_llm* llm, const char* name, char** text);

// Starts a request and returns without waiting for a token. `request` is the JSON body of /v1/chat/completions, or of
// /v1/completions with one prompt.
lockstep_status lockstep_submit(const lockstep_llm* llm, const char* request, lockstep_job** job);
// Waits for what a choice has added since the last call; a negative timeout waits without limit. `*piece` is valid
// until the next call with this job.
lockstep_status lockstep_next(lockstep_job* job, int timeout_ms, const lockstep_output** piece);
// Waits likewise for the end. `*result` is valid until the next call with this job.
lockstep_status lockstep_wait(lockstep_job* job, int timeout_ms, const lockstep_result** result);
// `output` is an index into the outputs of the latest result, or LOCKSTEP_PROMPT; for a piece it is 0. Neither of
// these two counts as a call that ends the life of a piece or a result, and `*details` lives as long as they do.
lockstep_status lockstep_details_of(lockstep_job* job, int output, const lockstep_details** details);
lockstep_status lockstep_prompt(const lockstep_job* job, lockstep_ids* prompt, uint64_t* seed);
// Starts a request whose `task` is embed, classify or rerank. `request` is the JSON body of that task's route.
lockstep_status lockstep_submit_pooling(const lockstep_llm* llm, const char* task, const char* request,
                                        lockstep_job** job);
// Waits for the end of such a request, and gives the values of its input number `index`, or LOCKSTEP_END if there are
// fewer inputs. `*values` is valid until the job is freed.
lockstep_status lockstep_pooled(lockstep_job* job, size_t index, const float** values, size_t* count);
// Cancels the request if it is still running. NULL is ignored.
void lockstep_job_free(lockstep_job* job);

// For event loops: `*descriptor` is readable while the watcher has tags to take. It is closed with the watcher.
lockstep_status lockstep_watcher_open(lockstep_watcher** watcher, int* descriptor);
void lockstep_watcher_close(lockstep_watcher* watcher);
// Gives the watcher `tag` once, as soon as lockstep_next(), or with `whole` lockstep_wait(), would return at once.
lockstep_status lockstep_watch(lockstep_watcher* watcher, lockstep_job* job, int whole, uint64_t tag);
// Returns how many it took. It never waits.
size_t lockstep_take_ready(lockstep_watcher* watcher, uint64_t* tags, size_t capacity);

// Release `*tokens`, `*text` and `*json` with lockstep_free().
lockstep_status lockstep_tokenize(const lockstep_llm* llm, const char* text, size_t size, int add_special,
                                  int32_t** tokens, size_t* count);
lockstep_status lockstep_detokenize(const lockstep_llm* llm, const int32_t* tokens, size_t count, char** text,
                                    size_t* size);
// As the methods of Llm in llm.h. The vocabulary is a list of strings, and a rendered chat {"text", "tokens"}.
lockstep_status lockstep_vocabulary(const lockstep_llm* llm, char** json);
lockstep_status lockstep_render(const lockstep_llm* llm, const char* request, char** json);
lockstep_status lockstep_describe(const lockstep_llm* llm, char** json);
lockstep_status lockstep_stored_type(const char* model, char** text);
void lockstep_free(void* memory);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif  // LOCKSTEP_LOCKSTEP_H_
