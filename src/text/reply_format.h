#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace lockstep {

enum class ToolSyntax {
  kNone,         // The reply holds no calls.
  kTaggedJson,   // <tool_call>{"name": ..., "arguments": {...}}</tool_call>: Hermes, Qwen2.5, Qwen3.
  kTaggedXml,    // <tool_call><function=f><parameter=p>...: Qwen3.5, Qwen3-Coder, Nemotron.
  kBareJson,     // {"name": ..., "parameters": {...}} as the whole reply: Llama 3.1.
  kGlm,          // <tool_call>f<arg_key>p</arg_key><arg_value>...
  kKimi,         // <|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{...}
  kGemma,        // <|tool_call>call:f{p:<|"|>...<|"|>}<tool_call|>
  kMistralList,  // [TOOL_CALLS][{"name": ..., "arguments": {...}, "id": ...}]: Mistral 7B and Nemo.
  kMistral,      // [TOOL_CALLS]f[CALL_ID]...[ARGS]{...}, perhaps without the id: Mistral's later models.
  kHarmony,      // A message with the recipient functions.f, among channels: gpt-oss.
};

// How the reply to one prompt is laid out. The default is plain text, as for a raw completion.
struct ReplyFormat {
  std::string reasoning_open;  // Both empty if the reply cannot hold reasoning.
  std::string reasoning_close;
  // What the template puts between reasoning_close and the content. Before an answer that is not JSON, a grammar has
  // the model write exactly this, so that every byte after it is the answer's.
  std::string after_reasoning;
  bool starts_in_reasoning = false;   // The prompt ends inside an open reasoning block.
  bool continues_reasoning = false;   // That block has text already, so whitespace at the reply's start belongs to it.
  bool drops_leading_space = false;   // The reply begins a text, before which SentencePiece puts a space.
  bool shows_control_tokens = false;  // They are text like any other, except inside a tool call.
  bool has_channels = false;          // It is a run of Harmony's messages, and a prefill lies inside the final one.
  ToolSyntax tool_syntax = ToolSyntax::kNone;
  // An object from each callable tool's name to its parameter schema; null with ToolSyntax::kNone.
  std::shared_ptr<const nlohmann::ordered_json> tools;
  std::vector<std::string> strict_tools;  // Sorted. The callable tools whose calls must fit their schemas.
  bool parallel_tool_calls = true;
  // What the prompt already holds of the reply after its reasoning: content, or calls of which the last may be open. A
  // grammar starts at its start. If it is not empty the reasoning is over, and the markers above are empty; a prompt
  // that ends inside a prefilled thought has starts_in_reasoning instead.
  std::string prefill;
};

}  // namespace lockstep
