#include "protocols/content.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "base/error.h"
#include "base/text_encoding.h"
#include "protocols/json_writer.h"

namespace lockstep {
namespace {

// Words by which part types and media types name what is not text, and what the model is told of it.
constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kMedia{{
    {"image", "An image"},
    {"screenshot", "An image"},
    {"audio", "A recording"},
    {"video", "A video"},
    {"pdf", "A PDF file"},
    {"encrypted", "Encrypted content"},
}};

std::optional<std::string_view> medium_named(std::string_view type) {
  const auto* found = std::find_if(kMedia.begin(), kMedia.end(),
                                   [&](const auto& medium) { return type.find(medium.first) != std::string::npos; });
  return found == kMedia.end() ? std::nullopt : std::optional(found->second);
}

void append_line(std::string& text, std::string_view line) {
  if (!text.empty() && text.back() != '\n') text += '\n';
  text.append(line) += '\n';
}

void leave_out(std::string& text, const Field& part, std::string_view what, Author author) {
  if (author == Author::kClient) {
    part["type"].refuse("is \"{:.64}\" and the part holds no plain text, but this server reads text only",
                        part["type"].string());
  }
  append_line(text, fmt::format("[{} was left out here, because you can read text only.]", what));
}

// Clients label source files with all sorts of media types, so the bytes decide.
std::optional<std::string> as_plain_text(const std::optional<std::string>& bytes) {
  if (!bytes || bytes->starts_with("%PDF-")) return std::nullopt;
  try {
    std::string text = decode_text(*bytes, "");
    if (text.find('\0') == std::string::npos) return text;
  } catch (const Error&) {
    // It is a binary file.
  }
  return std::nullopt;
}

// Those of the three attributes that are strings are shown.
template <class AppendBody>
void append_document(std::string& text, const Field& title, const Field& source, const Field& context,
                     const AppendBody& append_body) {
  std::string tag = "<document";
  for (const auto& [name, value] : {std::pair("title", &title), {"source", &source}, {"context", &context}}) {
    if (value->is_string()) tag += fmt::format(" {}={}", name, value->dump());
  }
  append_line(text, tag + ">");
  append_body();
  append_line(text, "</document>");
}

// Anthropic's `document` and `search_result`.
void append_source(std::string& text, const Field& part, Author author) {
  if (const Field citations = part["citations"]["enabled"]; citations.is_set() && author == Author::kClient) {
    citations.refuse("is not supported");
  }
  const auto append = [&](const auto& body) {
    append_document(text, part["title"], part["source"], part["context"], body);
  };
  const Field holder = part["source"].is_object() ? part["source"] : part;
  if (holder["content"]) return append([&] { append_content(text, holder["content"], author); });
  const std::string type = holder["type"].string_or("");
  const auto medium = medium_named(holder["media_type"].string_or(""));
  std::optional<std::string> body;
  if (type == "text") body = holder["data"].string();
  if (type == "base64" && !medium) body = as_plain_text(decode_base64(holder["data"].string()));
  if (!body) return leave_out(text, part, medium.value_or("A file"), author);
  append([&] { text += *body; });
}

// OpenAI's `file` and `input_file`, whose data is Base64, bare or in a data URL.
void append_file(std::string& text, const Field& part, Author author) {
  const Field file = part["file"].otherwise(part);
  const std::string whole = file["file_data"].otherwise(file["file_url"]).string_or("");
  std::string_view data = whole;
  std::optional<std::string_view> medium;
  if (const size_t comma = data.find(','); data.starts_with("data:") && comma != std::string_view::npos) {
    medium = medium_named(data.substr(0, data.find_first_of(";,")));
    data.remove_prefix(comma + 1);
  }
  const std::optional<std::string> body = whole.empty() || medium ? std::nullopt : as_plain_text(decode_base64(data));
  if (!body) return leave_out(text, part, medium.value_or("A file"), author);
  append_document(text, file["filename"], {}, {}, [&] { text += *body; });
}

// A hosted tool's result, such as a search hit or a program's output.
void append_record(std::string& text, const Field& part) {
  JsonWriter json;
  json.object();
  for (const auto& [name, value] : part.members()) {
    if (value && name != "content" && name != "cache_control" && !name.starts_with("encrypted_")) {
      json.key(name).raw(value.dump());
    }
  }
  append_line(text, json.finish());
  append_content(text, part["content"], Author::kTool);
}

void append_part(std::string& text, const Field& part, Author author) {
  const std::string type = part["type"].string_or("text");
  if (type.ends_with("text")) {
    text += part["text"].string();
  } else if (type == "refusal") {
    text += part["refusal"].string();
  } else if (type == "tool_reference") {
    append_line(text, part["tool_name"].otherwise(part["name"]).string());
  } else if (type == "document" || type == "search_result") {
    append_source(text, part, author);
  } else if (type == "file" || type == "input_file") {
    append_file(text, part, author);
  } else if (const auto medium = medium_named(type); medium || author == Author::kClient) {
    leave_out(text, part, medium.value_or(""), author);
  } else {
    append_record(text, part);
  }
}

}  // namespace

void append_content(std::string& text, const Field& content, Author author) {
  if (content.is_string()) {
    text += content.string();
  } else if (content.is_object()) {
    append_part(text, content, author);
  } else if (content.is_array()) {
    for (const Field& part : content.items()) append_content(text, part, author);
  } else if (content)
    content.refuse("must be a string or an array of content parts");
}

}  // namespace lockstep
