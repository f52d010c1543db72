#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace lockstep {

enum class ToolSyntax {
  kNone,        // The reply holds no calls.
  kTaggedJson,  // <tool_call>{"name": ..., "arguments": {...}}</tool_call>: Hermes, Qwen2.5, Qwen3.
  kTaggedXml,   // <tool_call><function=f><parameter=p>...: Qwen3.5, Qwen3-Coder, Nemotron.
  kBareJson,    // {"name": ..., "parameters": {...}} as the whole reply: Llama 3.1.
  kGlm,         // <tool_call>f<arg_key>p</arg_key><arg_value>...
  kKimi,        // <|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{...}
  kGemma,       // <|tool_call>call:f{p:<|"|>...<|"|>}<tool_call|>
};

// How the reply to one prompt is laid out. The default is plain text, as for a raw completion.
struct ReplyFormat {
  std::string reasoning_open;  // Both empty if the reply cannot hold reasoning.
  std::string reasoning_close;
  bool starts_in_reasoning = false;  // The prompt ends inside an open reasoning block.
  bool continues_reasoning = false;  // That block has text already, so whitespace at the reply's start belongs to it.
  bool drops_leading_space = false;  // The reply begins a text, before which SentencePiece puts a space.
  ToolSyntax tool_syntax = ToolSyntax::kNone;
  // An object from each callable tool's name to its parameter schema; null with ToolSyntax::kNone.
  std::shared_ptr<const nlohmann::ordered_json> tools;
  bool parallel_tool_calls = true;
};

}  // namespace lockstep
