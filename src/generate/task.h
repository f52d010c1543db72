#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "engine/request.h"
#include "generate/transcript.h"
#include "protocols/api_error.h"
#include "text/reply_format.h"
#include "text/stop_strings.h"

namespace lockstep {

// Puts a transcript into one API's words: either whole, or as server-sent events while it grows.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  virtual std::string whole(const Transcript& transcript) = 0;

  virtual std::string keep_alive() const { return ": keep-alive\n\n"; }
  virtual std::string begin() { return {}; }
  virtual std::string advance(const Transcript& transcript, const Progress& progress) = 0;
  virtual std::string end(const Transcript& transcript) = 0;
  virtual std::string fail(const Transcript& transcript, const ApiError& error) = 0;
};

inline std::string server_event(const std::string& data) { return "data: " + data + "\n\n"; }

inline std::string server_event(std::string_view name, const std::string& data) {
  return fmt::format("event: {}\ndata: {}\n\n", name, data);
}

// Of token ids and logprobs in one response's echoed prompts, and again in its replies unless they are streamed.
// Without it a small request could ask for gigabytes.
inline constexpr size_t kMaxTokenEntries = size_t{4} << 20;

// A generating request of any API, translated.
struct Task {
  std::vector<Request> requests;  // one per prompt, all with the same number of choices
  ReplyFormat format;
  StopStrings stop_strings;
  bool stream = false;
  bool keep_tokens = false;
  bool is_truncated = false;  // the request asked for its prompt to be cut to fit the context, and it was
  bool report_cached_tokens = true;
  std::unique_ptr<ReplyWriter> writer;
};

}  // namespace lockstep
