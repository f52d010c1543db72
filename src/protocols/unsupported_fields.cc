#include <algorithm>
#include <string_view>

#include "base/error.h"
#include "protocols/api_call.h"

namespace lockstep {
namespace {

constexpr unsigned bit(RequestKind kind) { return 1U << static_cast<unsigned>(kind); }

constexpr unsigned kTokenCompletion = bit(RequestKind::kTokenCompletion);
constexpr unsigned kTextCompletion = bit(RequestKind::kCompletion);
constexpr unsigned kCompletion = kTextCompletion | kTokenCompletion;
constexpr unsigned kChat = bit(RequestKind::kChat);
constexpr unsigned kResponse = bit(RequestKind::kResponse);
constexpr unsigned kMessage = bit(RequestKind::kMessage);
constexpr unsigned kText = bit(RequestKind::kTextTokens);
constexpr unsigned kGenerating = kCompletion | kChat | kResponse | kMessage;
// What changes a prompt also changes its tokens and their count.
constexpr unsigned kChatPrompt = kChat | bit(RequestKind::kChatTokens);
constexpr unsigned kMessagePrompt = kMessage | bit(RequestKind::kMessageTokens);
constexpr unsigned kConversation = kChatPrompt | kResponse | kMessagePrompt;
constexpr unsigned kPrompt = kCompletion | kConversation;
constexpr unsigned kChatPooling = bit(RequestKind::kChatPooling);
constexpr unsigned kRerank = bit(RequestKind::kRerank);
constexpr unsigned kPooling = bit(RequestKind::kTextPooling) | kChatPooling | kRerank;

constexpr std::string_view kEmpty = R"([false, 0, "", [], {}])";
constexpr std::string_view kNever = "[false]";
constexpr std::string_view kOne = "[1]";
constexpr std::string_view kTrue = "[true]";
constexpr std::string_view kZeroOrLess = "[0, -1]";
constexpr std::string_view kPlainText = R"([{}, {"type": "text"}])";

constexpr std::string_view kUseFormat = "for JSON, use this route's own response format";
constexpr std::string_view kUseStructuredOutputs = "use structured_outputs";
constexpr std::string_view kUseTokenIds = "use return_token_ids on /v1/chat/completions or /v1/completions";
constexpr std::string_view kUseLogprobs = "use logprobs on /v1/chat/completions or /v1/completions";
constexpr std::string_view kUseChat = "use /v1/chat/completions";
constexpr std::string_view kStateless = "send the whole input, or previous_response_id on /v1/responses";
constexpr std::string_view kOwnSummary = "ask the model for a summary instead";
constexpr std::string_view kAdapterByName = "give the name of a loaded adapter as model";
constexpr std::string_view kTextOnly = "this server reads and writes text only";
constexpr std::string_view kImagesAsParts = "send images as parts of a message";

struct UnsupportedField {
  std::string_view path;  // "a[].b" is b in every item of a
  unsigned kinds = kGenerating;
  std::string_view off = kEmpty;  // a JSON list of the values that ask for nothing
  std::string_view advice;
};

// Clients of llama.cpp send its fields on every route, and so each row holds on every route that lacks the feature.
// docs/reference/api.md lists the fields that are missing here because they cannot change a result.
constexpr UnsupportedField kUnsupported[] = {
    // Samplers
    {"adaptive_target", kGenerating, "[-1]"},
    {"custom_logit_processor"},
    {"custom_params"},
    {"dry_multiplier"},
    {"dynatemp_range"},
    {"extra_args", kTokenCompletion},
    {"length_penalty", kGenerating, kOne},
    {"logits_processors"},
    {"min_keep", kGenerating, "[0, 1]"},
    {"mirostat"},
    {"no_repeat_ngram_size"},
    {"samplers"},
    {"sampling_params", kGenerating & ~kTokenCompletion, kEmpty, "put its fields in the body itself"},
    {"tfs_z", kGenerating, kOne},
    {"top_a"},
    {"top_n_sigma", kGenerating, kZeroOrLess},
    {"trace_decode_token_ids"},
    {"typical_p", kGenerating, kOne},
    {"use_beam_search"},
    {"vllm_xargs"},
    {"watermark", kGenerating, R"([false, {}, {"enabled": false}])"},
    {"watermarking"},
    {"xtc_probability"},

    // Constraints
    {"ebnf", kGenerating, kEmpty, kUseStructuredOutputs},
    {"grammar", kGenerating, kEmpty, kUseStructuredOutputs},
    {"grammar_triggers"},
    {"guided_choice", kGenerating, kEmpty, kUseStructuredOutputs},
    {"guided_grammar", kGenerating, kEmpty, kUseStructuredOutputs},
    {"guided_json", kGenerating, R"([""])", kUseFormat},
    {"guided_regex", kGenerating, kEmpty, kUseStructuredOutputs},
    {"guided_whitespace_pattern"},
    {"json_schema", kGenerating, R"([""])", kUseFormat},
    {"n_indent"},
    {"regex", kGenerating, kEmpty, kUseStructuredOutputs},
    {"structural_tag"},
    {"response_format", kResponse | kMessage, kPlainText, kUseFormat},
    {"response_format", kTokenCompletion, kPlainText, kUseStructuredOutputs},
    {"text.format", kGenerating & ~kResponse, kPlainText, kUseFormat},
    {"output_config.format", kGenerating & ~kMessage, kPlainText, kUseFormat},
    {"output_format", kGenerating & ~kMessage, kPlainText, kUseFormat},

    // Where a reply ends
    {"output_config.task_budget"},
    {"prompt_cache_options.prewarm", kGenerating, kEmpty, "set the token limit to 0"},
    {"repetition_detection"},
    {"stop_regex"},
    {"t_max_predict_ms", kGenerating, kZeroOrLess},

    // Reasoning
    {"include_reasoning", kGenerating & ~kCompletion, kTrue},
    {"reasoning.experimental"},
    {"reasoning.mode", kGenerating, R"(["standard"])"},
    {"reasoning_budget_end_tag"},
    {"reasoning_budget_end_tags"},
    {"reasoning_budget_message"},
    {"reasoning_budget_start_tag"},
    {"reasoning_budget_tokens", kCompletion, "[-1]", kUseChat},
    {"reasoning_format", kGenerating & ~kCompletion, R"(["auto", "deepseek"])"},
    {"separate_reasoning", kGenerating & ~kCompletion, kTrue},
    {"thinking_budget_tokens", kCompletion, "[-1]", kUseChat},
    {"thinking_token_budget", kCompletion, "[-1]", kUseChat},

    // What a response holds
    {"best_of", kResponse | kMessage, kOne, kUseChat},
    {"n", kResponse | kMessage, kOne, kUseChat},
    {"n_cmpl", kResponse | kMessage, kOne, kUseChat},
    {"chat_format"},
    {"chat_parser"},
    {"echo", kGenerating & ~kTextCompletion},
    {"enable_response_messages"},
    {"logprob_token_ids"},
    {"logprobs", kResponse | kMessage, kEmpty, kUseChat},
    {"n_probs", kGenerating, kEmpty, kUseLogprobs},
    {"parse_tool_calls", kGenerating & ~kCompletion, kTrue},
    {"post_sampling_probs"},
    {"preserved_tokens"},
    {"prompt_logprob_token_ids"},
    {"prompt_logprobs", kResponse | kMessage, kNever, kUseChat},
    {"response_fields"},
    {"return_assistant_tokens_mask", kPrompt},
    {"return_flat_raw_output_top_logprobs"},
    {"return_hidden_states"},
    {"return_input_ids_in_sglext", kGenerating, kEmpty, kUseTokenIds},
    {"return_logprob", kGenerating, kEmpty, kUseLogprobs},
    {"return_meta_info"},
    {"return_output_ids_in_sglext", kGenerating, kEmpty, kUseTokenIds},
    {"return_prompt_text"},
    {"return_prompt_token_ids", kGenerating, kEmpty, kUseTokenIds},
    {"return_routed_experts", kGenerating, kEmpty, "start the server with --enable-return-routed-experts"},
    {"return_sampling_mask", kGenerating, kEmpty, "use /inference/v1/generate, and --return-sampling-mask"},
    {"return_token_ids", kResponse | kMessage, kEmpty, kUseChat},
    {"return_token_strs", kText | bit(RequestKind::kChatTokens)},
    {"return_tokens", kGenerating, kEmpty, kUseTokenIds},
    {"sampling_logprobs_mode", kGenerating, kEmpty, "start the server with --logprobs-mode"},
    {"token_ids_logprob"},
    {"top_logprobs", kGenerating & ~kChat, kEmpty, kUseLogprobs},
    {"top_logprobs_num", kGenerating, kEmpty, kUseLogprobs},
    {"with_pieces", kText | bit(RequestKind::kChatTokens)},

    // The prompt
    {"add_generation_prompt", kResponse | kMessagePrompt, kTrue, kUseChat},
    {"add_special_tokens", kConversation, kEmpty, "the chat template adds them"},
    {"chat_template", kConversation, kEmpty, "start the server with --chat-template"},
    {"continue_final_message", kResponse | kMessagePrompt, kEmpty, kUseChat},
    {"documents", kPrompt},
    {"generation_prompt", kPrompt},
    {"input_embeds", kPrompt},
    {"input_ids", kPrompt, kEmpty, "send token ids as the prompt of /v1/completions"},
    {"instructions", kPrompt & ~kResponse, kEmpty, "put them in the prompt"},
    {"prompt", kResponse},
    {"prompt_embeds", kPrompt},
    {"suffix", kPrompt & ~kTextCompletion},
    {"system", kPrompt & ~kMessagePrompt, kEmpty, "put it in the prompt"},
    {"truncate_prompt_tokens", kPrompt | kText},
    {"truncation", kPrompt & ~kResponse, R"([false, "disabled"])"},

    // Tools
    {"function_call", kPrompt, R"(["none", "auto"])", "use tool_choice"},
    {"functions", kPrompt, kEmpty, "use tools"},
    {"mcp_servers", kPrompt},
    {"messages[].function_call", kChatPrompt, kEmpty, "use tool_calls"},
    {"parallel_tool_calls", kMessage, kTrue, "use tool_choice.disable_parallel_tool_use"},
    {"tool_choice", kCompletion, R"(["none", "auto"])", kUseChat},
    {"tools", kCompletion, kEmpty, kUseChat},
    {"web_search_options", kPrompt, kNever},

    // Embeddings, classes and relevance
    {"add_special_tokens", kChatPooling, kEmpty, "the chat template adds them"},
    {"add_special_tokens", kRerank, kTrue},
    {"chat_template", kPooling, kEmpty, "start the server with --chat-template"},
    {"embd_normalize", kPooling, "[2]", "use use_activation"},
    {"embed_dtype", kPooling, R"(["float32"])"},
    {"endianness", kPooling, R"(["native", "little"])"},
    {"max_chunks_per_doc", kRerank},
    {"output_dimension", kPooling, kEmpty, "use dimensions"},
    {"padding", kPooling, R"([false, "do_not_pad"])"},
    {"prompt_name", kPooling, kEmpty, "put the prompt before the text"},
    {"rank_fields", kRerank},
    {"stream", kPooling},

    // Other media
    {"audio", kGenerating, kEmpty, kTextOnly},
    {"audio_data", kPrompt, kEmpty, kTextOnly},
    {"content_parts", kTokenCompletion, kEmpty, kImagesAsParts},
    {"features", kTokenCompletion, kEmpty, kImagesAsParts},
    {"image_data", kPrompt, kEmpty, kImagesAsParts},
    {"messages[].audio", kChatPrompt, kEmpty, kTextOnly},
    {"modalities", kGenerating, R"([[], ["text"]])", kTextOnly},
    {"video_data", kPrompt, kEmpty, kTextOnly},

    // Other models, and state that a server keeps
    {"background"},
    {"compaction", kPrompt, kNever, kOwnSummary},
    {"container", kPrompt},
    {"context_management", kPrompt & ~kMessagePrompt, kEmpty, kOwnSummary},
    {"conversation", kPrompt, kEmpty, kStateless},
    {"ec_transfer_params"},
    {"kv_transfer_params"},
    {"lora[].scale", kGenerating, kEmpty, kAdapterByName},
    {"lora_path", kGenerating, R"(["", [], [null]])", kAdapterByName},
    {"moderation"},
    {"previous_input_messages", kPrompt, kEmpty, kStateless},
    {"previous_response_id", kPrompt & ~kResponse, kEmpty, kStateless},
    {"resumption", kGenerating, R"([{}, {"type": "disabled"}])", kStateless},
    {"session_params", kPrompt, kEmpty, kStateless},
    {"thread", kPrompt, kNever, kStateless},
};

void check(const Field& parent, std::string_view path, const UnsupportedField& row) {
  const size_t end = std::min(path.find_first_of(".["), path.size());
  const Field field = parent[path.substr(0, end)];
  if (!field) return;
  if (end == path.size()) {
    if (field.is_among(row.off)) return;
    field.refuse("is not supported{}{}", row.advice.empty() ? "" : ": ", row.advice);
  }
  if (path[end] == '[') {
    for (const Field& item : field.items()) check(item, path.substr(end + 3), row);
  } else if (field.is_object()) {  // A line of a data set may have a `text` of its own.
    check(field, path.substr(end + 1), row);
  }
}

}  // namespace

void refuse_unsupported(const Field& body, RequestKind kind) {
  for (const UnsupportedField& row : kUnsupported) {
    if ((row.kinds & bit(kind)) != 0) check(body, row.path, row);
  }
}

}  // namespace lockstep
