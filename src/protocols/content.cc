#include "protocols/content.h"

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/strings.h"
#include "base/text_encoding.h"
#include "image/decode.h"
#include "protocols/json_writer.h"

namespace lockstep {
namespace {

constexpr std::string_view kImage = "An image";

// Words by which part types and media types name what is not text, and what the model is told of it.
constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kMedia{{
    {"image", kImage},
    {"screenshot", kImage},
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

constexpr std::string_view kTextOnly = "this server reads text only";

// Where content goes.
struct Target {
  std::string& text;
  Author author;
  std::vector<PlacedImage>* images = nullptr;  // null if none can be taken
  std::string_view image_obstacle = kTextOnly;
};

void append_all(const Target& target, const Field& content);

void append_line(std::string& text, std::string_view line) {
  if (!text.empty() && text.back() != '\n') text += '\n';
  text.append(line) += '\n';
}

void leave_out(const Target& target, const Field& part, std::string_view what) {
  const bool sees = target.images != nullptr;
  if (target.author == Author::kClient) {
    const std::string_view reason = what == kImage ? target.image_obstacle : kTextOnly;
    part["type"].refuse("is \"{:.64}\" and the part holds no plain text, but {}", part["type"].string(),
                        sees ? "this server reads only text and PNG, JPEG or WebP images" : reason);
  }
  append_line(target.text, fmt::format("[{} was left out here, because you can read {}.]", what,
                                       sees ? "only text and PNG, JPEG or WebP images" : "text only"));
}

// Base64, bare or in a data URL.
struct InlineData {
  explicit InlineData(std::string_view whole) : digits(whole) {
    if (const size_t comma = whole.find(','); whole.starts_with("data:") && comma != std::string_view::npos) {
      media_type = whole.substr(0, whole.find_first_of(";,")).substr(std::string_view("data:").size());
      digits.remove_prefix(comma + 1);
    }
  }

  std::string_view media_type;
  std::string_view digits;
};

void place_image(const Target& target, ImageSource source) {
  target.images->push_back({target.text.size(), std::make_shared<const ImageSource>(std::move(source))});
}

// False unless the model sees and the bytes are of a format that it can be shown.
bool place_if_image(const Target& target, const Field& part, std::optional<std::string>& bytes) {
  if (target.images == nullptr || !bytes || !is_image_file(*bytes)) return false;
  place_image(target, {part.path(), std::move(*bytes)});
  return true;
}

// OpenAI's `image_url` and `input_image`, Anthropic's `image`, and MCP's, which some clients pass on as it is.
void append_image(const Target& target, const Field& part) {
  const Field holder = part["source"].otherwise(part["image_url"].is_object() ? part["image_url"] : part);
  const Field address = holder["url"].otherwise(holder["image_url"]);
  const Field given = address.otherwise(holder["data"]);
  if (target.images == nullptr || (!given && target.author == Author::kTool)) return leave_out(target, part, kImage);
  if (!given) part.refuse("holds neither an image nor its URL; file ids are not supported");
  if (address && !address.string().starts_with("data:")) {
    return place_image(target, {.name = part.path(), .url = address.string()});
  }
  const InlineData data(given.string());
  std::optional<std::string> bytes = decode_base64(data.digits);
  if (!bytes) given.refuse("is not Base64");
  if (place_if_image(target, part, bytes)) return;
  const std::string type = holder["media_type"].otherwise(holder["mimeType"]).string_or(data.media_type);
  if (target.author == Author::kTool && !is_listed(type, "image/png image/jpeg image/webp")) {
    return leave_out(target, part, kImage);
  }
  part.refuse("is not a PNG, JPEG or WebP file");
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
void append_source(const Target& target, const Field& part) {
  std::string& text = target.text;
  if (const Field citations = part["citations"]["enabled"]; citations.is_set() && target.author == Author::kClient) {
    citations.refuse("is not supported");
  }
  const auto append = [&](const auto& body) {
    append_document(text, part["title"], part["source"], part["context"], body);
  };
  const Field holder = part["source"].is_object() ? part["source"] : part;
  if (holder["content"]) return append([&] { append_all(target, holder["content"]); });
  const std::string type = holder["type"].string_or("");
  const auto medium = medium_named(holder["media_type"].string_or(""));
  std::optional<std::string> body;
  if (type == "text") body = holder["data"].string();
  if (type == "base64" && !medium) body = as_plain_text(decode_base64(holder["data"].string()));
  if (!body) return leave_out(target, part, medium.value_or("A file"));
  append([&] { text += *body; });
}

// OpenAI's `file` and `input_file`, whose data is Base64, bare or in a data URL.
void append_file(const Target& target, const Field& part) {
  const Field file = part["file"].otherwise(part);
  const std::string whole = file["file_data"].otherwise(file["file_url"]).string_or("");
  const InlineData data(whole);
  const std::optional<std::string_view> medium = medium_named(data.media_type);
  std::optional<std::string> bytes = whole.empty() ? std::nullopt : decode_base64(data.digits);
  if (place_if_image(target, part, bytes)) return;
  const std::optional<std::string> body = medium ? std::nullopt : as_plain_text(bytes);
  if (!body) return leave_out(target, part, medium.value_or("A file"));
  append_document(target.text, file["filename"], {}, {}, [&] { target.text += *body; });
}

// A hosted tool's result, such as a search hit or a program's output.
void append_record(const Target& target, const Field& part) {
  JsonWriter json;
  json.object();
  for (const auto& [name, value] : part.members()) {
    if (value && name != "content" && name != "cache_control" && !name.starts_with("encrypted_")) {
      json.key(name).raw(value.dump());
    }
  }
  append_line(target.text, json.finish());
  append_all(target, part["content"]);
}

void append_part(const Target& target, const Field& part) {
  const std::string type = part["type"].string_or("text");
  const std::optional<std::string_view> medium = medium_named(type);
  if (type.ends_with("text")) {
    target.text += part["text"].string();
  } else if (type == "refusal") {
    target.text += part["refusal"].string();
  } else if (type == "tool_reference") {
    append_line(target.text, part["tool_name"].otherwise(part["name"]).string());
  } else if (type == "document" || type == "search_result") {
    append_source(target, part);
  } else if (type == "file" || type == "input_file") {
    append_file(target, part);
  } else if (medium == kImage) {
    append_image(target, part);
  } else if (medium || target.author == Author::kClient) {
    leave_out(target, part, medium.value_or(""));
  } else {
    append_record(target, part);
  }
}

void append_all(const Target& target, const Field& content) {
  if (content.is_string()) {
    target.text += content.string();
  } else if (content.is_object()) {
    append_part(target, content);
  } else if (content.is_array()) {
    for (const Field& part : content.items()) append_all(target, part);
  } else if (content) {
    content.refuse("must be a string or an array of content parts");
  }
}

}  // namespace

void append_content(std::string& text, const Field& content, Author author) { append_all({text, author}, content); }

void append_content(ClientMessage& message, const Field& content, Author author, const Chat& chat) {
  append_all({message.text, author, chat.image_obstacle.empty() ? &message.images : nullptr, chat.image_obstacle},
             content);
}

}  // namespace lockstep
