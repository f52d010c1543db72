// Lockstep's C++ interface. docs/reference/libraries.md is its manual.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)
namespace lockstep {

// The options of the command line; the manual lists each beside its flag. A zero is fitted to the machine.
// New members go last, so that initialisers keep their meaning. The tag here and on other structs rises with each
// release that adds one, so that a program compiled for a shorter struct fails to link and is never misread.
struct [[gnu::abi_tag("v2")]] LlmOptions {
  std::string device = "auto";  // auto, cpu, cuda, cuda:N, a list such as cuda:0,1, or reference
  int threads = 0;
  int context = 0;
  int max_sequences = 0;
  int kv_cache_bits = 16;            // 16 or 8; changes the results
  int64_t memory_limit = 0;          // in bytes
  std::string speculation = "auto";  // auto, off, ngram or mtp
  bool prefix_cache = true;
  std::string chat_template;                   // Jinja source that replaces the model's own
  int activation_bits = 0;                     // 16, on a GPU 8 or 4; 0 follows the checkpoint; changes the results
  std::string instruction_set = "best";        // best, portable, avx2 or avx512
  int64_t pinned_limit = 0;                    // bytes of host memory for experts; if they need more, they go to disk
  int draft_length = 0;                        // draft tokens per step
  int step_rows = 0;                           // most tokens in a step
  std::optional<int64_t> host_cache;           // bytes for prefixes that leave the GPU; unset is fitted, and 0 is none
  bool graphs = true;                          // replays CUDA graphs
  std::string twin_format;                     // with a config.json as the model, makes random weights of this format
  int twin_layers = 0;                         // keeps only the first layers of such a twin
  std::string logprobs_mode = "raw_logprobs";  // or processed_logprobs; changes the results
  bool return_sampling_mask = false;           // with each token, those that top-k, top-p and min-p left
  bool enable_return_routed_experts = false;   // with each reply, the experts that its tokens went to
  bool enable_lora = false;                    // makes room for the adapters of load_lora()
  int max_loras = 0;                           // in one batch, while others wait; 0 is 4
  int max_lora_rank = 0;                       // 0 is 16
  std::string cache_folder;                    // where the prefix cache outlives the process
  int64_t cache_folder_limit = 0;              // in bytes; 0 is 20 GB
  int pipeline_parallel_size = 0;              // devices that share the layers; 0 is as few as the model needs
  bool images = true;                          // loads the vision tower, if the model has one
  std::string mmproj;                          // the GGUF file of that tower; empty looks beside the model
  int max_image_tokens = 0;                    // 0 is the model's own number, up to 4,096; changes the results
};

// What is unset comes from the model's generation config.
struct [[gnu::abi_tag("v2")]] Sampling {
  std::optional<int> max_tokens;  // unset: 16 for generate(), and the rest of the context for chat()
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<uint64_t> seed;  // unset: a random one, which JobResult reports
  std::vector<std::string> stop;
  int choices = 1;
  int top_logprobs = 0;
  std::string json_schema;  // the reply must be JSON of this schema
  std::optional<float> repetition_penalty;
  std::optional<float> frequency_penalty;
  std::optional<float> presence_penalty;
  // At most one of the next four and json_schema may be set.
  bool json_object = false;         // the reply must be a JSON object
  std::string regex;                // it must match this regular expression as a whole
  std::vector<std::string> choice;  // it must be one of these
  std::string grammar;              // it must follow this EBNF grammar
  bool strict = false;              // a list of properties in json_schema is complete unless the schema says otherwise

  // These mean what the fields of the same names do in the HTTP API.
  int min_tokens = 0;
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  std::optional<std::vector<int32_t>> allowed_token_ids;
  std::vector<std::string> bad_words;
  bool skip_special_tokens = true;
  bool include_stop_str_in_output = false;
  std::optional<int> prompt_logprobs;
  int routed_experts_prompt_start = 0;

  std::string lora;  // the name of a loaded adapter; empty for the base model
};

struct [[gnu::abi_tag("v2")]] ChatMessage {
  std::string role;
  std::string content;
  std::vector<std::string> images = {};  // the bytes of PNG, JPEG or WebP files, which come before the content
};

struct Candidate {
  int32_t id = 0;
  float logprob = 0;
};

struct [[gnu::abi_tag("v2")]] ScoredToken {
  int32_t id = 0;
  float logprob = 0;                   // NaN in a prompt that was not scored, and for a prompt's first token
  std::vector<Candidate> top;          // best first
  int rank = 0;                        // from 1, if the request asks for top logprobs or prompt logprobs; else 0
  std::vector<int32_t> sampling_mask;  // with return_sampling_mask, the tokens that it was drawn from, if any were cut
};

struct FunctionCall {
  int index = 0;
  std::string name;       // in a stream, only a call's first piece has it
  std::string arguments;  // JSON text
};

// The experts that each token but the last was routed to, from routed_experts_prompt_start on.
struct ExpertChoices {
  std::vector<uint16_t> ids;  // [tokens, layers, per_layer]
  int layers = 0;             // those without experts report zeros; 0 without enable_return_routed_experts
  int per_layer = 0;
  int experts = 0;  // in each layer that has any
};

// The tokens of a reply from `start` up to `end`, and the weights that wrote them.
struct WeightVersionSpan {
  std::string version;
  int start = 0;
  int end = 0;
  std::string fingerprint;
};

// One choice's whole reply, or what a stream adds to it. The strings are valid UTF-8.
struct [[gnu::abi_tag("v2")]] Output {
  int choice = 0;
  std::string text;
  std::string reasoning;
  std::vector<FunctionCall> tool_calls;
  std::vector<ScoredToken> tokens;
  std::string finish_reason;                       // stop, length, tool_calls or abort; empty while more will follow
  std::string stop_string;                         // the one that ended the reply, if any did
  std::optional<int32_t> stop_token;               // the one of stop_token_ids that ended the reply
  ExpertChoices routed_experts;                    // once the choice has ended
  std::vector<WeightVersionSpan> weight_versions;  // likewise
};

struct [[gnu::abi_tag("v2")]] JobResult {
  std::vector<ScoredToken> prompt;
  std::vector<Output> outputs;  // one per choice
  int cached_tokens = 0;
  uint64_t seed = 0;
  std::vector<std::vector<float>> pooled;  // for each input of submit_pooling()
};

struct RenderedChat {
  std::string text;
  std::vector<int32_t> tokens;
};

// A trainer's tensor: contiguous, and under its name in a Hugging Face folder.
struct NamedTensor {
  std::string name;
  std::string dtype;  // F32, F16, BF16, F8_E4M3 or U8
  std::vector<int64_t> shape;
  const void* data = nullptr;
  int gpu = -1;  // CUDA's number for the GPU that holds it, or -1 for the host
};

// A request that is running, in one batch with all others of its model. Destroying it cancels it. It keeps the model
// loaded. If the engine fails, its methods throw std::runtime_error, and if the reply cannot meet its constraint,
// std::invalid_argument.
class Job {
 public:
  Job(Job&&) noexcept;
  Job& operator=(Job&&) noexcept;
  ~Job();

  // Waits for what a choice has added since the last call. Empty once all has been read.
  std::optional<Output> next();
  // Waits for the end. The reference lives as long as the job.
  const JobResult& result();

  // Each waits at most `limit`, and says whether next() or result() would now return at once.
  bool wait_for_next(std::chrono::milliseconds limit);
  bool wait_for_result(std::chrono::milliseconds limit);

  // For event loops. Each calls `wake` once, as soon as next() or result() would return at once: on this thread or on
  // the engine's, so `wake` must be quick and not throw. It replaces an earlier one that has not been called.
  void notify_next(std::function<void()> wake);
  void notify_result(std::function<void()> wake);

  const std::vector<int32_t>& prompt() const;
  uint64_t seed() const;

  struct State;
  explicit Job(std::unique_ptr<State> state);

 private:
  std::unique_ptr<State> state_;
};

// A loaded model. Copies share it, and any thread may call any method. A malformed option or request, or a prompt
// that is too long, throws std::invalid_argument; every other failure throws std::runtime_error.
class Llm {
 public:
  // `model` is a GGUF file, a Hugging Face folder or owner/repo[:quant] on the hub.
  explicit Llm(const std::string& model, const LlmOptions& options = {});

  // These four return once the prompt is tokenized and a schema or grammar is compiled.
  Job generate(std::string_view prompt, const Sampling& sampling = {}) const;
  Job generate(const std::vector<int32_t>& prompt, const Sampling& sampling = {}) const;
  Job chat(const std::vector<ChatMessage>& messages, const Sampling& sampling = {}) const;
  // `request` is the JSON body of /v1/chat/completions, or of /v1/completions with one prompt.
  Job submit(std::string_view request) const;

  // The logprob of each token after those before it: the same bits as when it was generated.
  std::vector<ScoredToken> score(const std::vector<int32_t>& tokens, int top_logprobs = 0) const;
  std::vector<ScoredToken> score(const std::vector<int32_t>& tokens, int top_logprobs, const std::string& lora) const;

  // With enable_lora: reads a PEFT folder, which Sampling::lora or a body's `model` then chooses by name. Running jobs
  // keep the adapter that they began with, whatever becomes of its name.
  void load_lora(const std::string& name, const std::string& folder, bool replace = false) const;
  void unload_lora(const std::string& name) const;

  // For each text, an embedding model's vector or a classifier's value for each label. They wait for the result.
  std::vector<std::vector<float>> embed(const std::vector<std::string>& texts, int dimensions = 0) const;
  std::vector<std::vector<float>> classify(const std::vector<std::string>& texts, bool use_activation = true) const;
  // Each document's relevance, in the documents' order.
  std::vector<float> rerank(std::string_view query, const std::vector<std::string>& documents,
                            std::optional<std::string> instruction = {}) const;
  // `task` is embed, classify or rerank, and `request` the JSON body of its route.
  Job submit_pooling(std::string_view task, std::string_view request) const;
  // A classifier's; empty for other models.
  const std::vector<std::string>& labels() const;

  std::vector<int32_t> tokenize(std::string_view text, bool add_special = true) const;
  std::string detokenize(const std::vector<int32_t>& tokens) const;
  // Each token as the model's files spell it.
  std::vector<std::string> vocabulary() const;
  // The prompt that submit() would make of this body of /v1/chat/completions.
  RenderedChat render(std::string_view request) const;

  // A JSON object: name, generation (the default sampling settings), tokens (their number), special_ids, bos_id,
  // eos_id, pad_id, unknown_id and chat_template.
  std::string describe() const;
  // The type of most of a model's matrices, such as BF16 or Q4_K. It downloads the model, but does not load it.
  static std::string stored_type(const std::string& model);

  int context() const;
  // Under equal fingerprints, a seeded request that fits the context gets the same reply.
  const std::string& fingerprint() const;
  std::string fingerprint(const std::string& lora) const;

  // These two replace weights in place: all of them from a folder or a GGUF file, or any of them from tensors. A
  // refused update changes nothing. Work that writes a tensor on a GPU must have ended, or be on the default stream.
  // With an empty `version` the new weights go by their fingerprint.
  void update_weights(const std::string& path, const std::string& version = {}) const;
  void update_weights(const std::vector<NamedTensor>& tensors, const std::string& version = {}) const;
  // Reads them again from where the model was loaded.
  void reload_weights() const;
  const std::string& weight_version() const;
  void set_weight_version(const std::string& version) const;

  // Unfinished jobs end ("abort"), finish first ("wait") or stand still ("keep").
  void pause(std::string_view mode = "abort") const;
  void resume() const;
  bool is_paused() const;
  void reset_prefix_cache() const;
  // Level 0 only pauses, 1 frees the cache and parks the weights on the host, and 2 drops the weights too.
  void sleep(int level = 1, std::string_view mode = "abort") const;
  // The tags are "weights" and "kv_cache"; none means both. Returns whether nothing sleeps any more.
  bool wake_up(const std::vector<std::string>& tags = {}) const;
  bool is_sleeping() const;

  struct State;

 private:
  std::shared_ptr<State> state_;
};

const char* version();

// Turns progress and notes on stderr off or on, for the whole process. Warnings stay.
void set_quiet(bool quiet);

}  // namespace lockstep
#pragma GCC visibility pop
