// Prints the settings with which a coding agent uses a running server.
#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/field.h"
#include "base/files.h"
#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"
#include "hub/http.h"

namespace lockstep {
namespace {

// The settings name this variable, so that no key lands in a file.
constexpr const char* kKeyVariable = "LOCKSTEP_API_KEY";
constexpr size_t kMaxAnswerBytes = 1 << 20;
constexpr int kLongestReply = 32'000;

struct Endpoint {
  int reply_tokens() const { return std::min(kLongestReply, context / 4); }

  std::string url;
  bool has_key = false;
  std::string model;
  int context = 0;
  Json modalities;
};

Endpoint ask_server(std::string url) {
  for (const std::string_view end : {"/", "/v1"}) {
    if (url.ends_with(end)) url.resize(url.size() - end.size());
  }
  const char* key = std::getenv(kKeyVariable);
  const HubSettings settings{.endpoint = url, .token = key == nullptr ? "" : key, .stall_seconds = 600};
  std::string body;
  const auto take = [&](const HttpResponse& /*response*/, std::string_view bytes) {
    if (body.append(bytes).size() > kMaxAnswerBytes) fail("{} is not a Lockstep server", url);
  };
  int status = 0;
  try {
    status = http_get(settings, {.url = url + "/v1/models"}, take).status;
  } catch (const TransientError& error) {
    fail("{}; start `lockstep serve` first, or give its address with --url", error.what());
  }
  if (status == 401) fail("{} needs an API key; set {} to one", url, kKeyVariable);
  if (status != 200) fail("{}/v1/models answered with status {}", url, status);
  const std::vector<Field> models = Field(parse_json(body, url), url)["data"].items();
  if (models.empty()) fail("{} lists no model", url);
  return {url, !settings.token.empty(), models[0]["id"].string(), models[0]["max_model_len"].count(1 << 30),
          models[0]["input_modalities"].strings()};
}

std::string for_shell(const std::string& text) { return "'" + replace_all(text, "'", "'\\''") + "'"; }

std::string claude_settings(const Endpoint& server) {
  std::string text;
  const auto add = [&](std::string_view name, const auto& value) {
    text += fmt::format("export {}={}\n", name, value);
  };
  add("ANTHROPIC_BASE_URL", for_shell(server.url));
  add("ANTHROPIC_AUTH_TOKEN", server.has_key ? fmt::format("\"${}\"", kKeyVariable) : "none");
  for (const char* use : {"", "_DEFAULT_OPUS", "_DEFAULT_SONNET", "_DEFAULT_HAIKU"}) {
    add(fmt::format("ANTHROPIC{}_MODEL", use), for_shell(server.model));
  }
  add("CLAUDE_CODE_MAX_CONTEXT_TOKENS", server.context);
  add("CLAUDE_CODE_MAX_OUTPUT_TOKENS", server.reply_tokens());
  return text;
}

// A JSON string is a TOML string too.
std::string codex_settings(const Endpoint& server) {
  return fmt::format(
      "model = {}\nmodel_context_window = {}\nmodel_provider = \"lockstep\"\n\n"
      "[model_providers.lockstep]\nname = \"Lockstep\"\nbase_url = {}\nwire_api = \"responses\"\n{}",
      dump_json(server.model), server.context, dump_json(server.url + "/v1"),
      server.has_key ? fmt::format("env_key = \"{}\"\n", kKeyVariable) : "");
}

std::string opencode_settings(const Endpoint& server) {
  Json settings = {{"model", "lockstep/" + server.model}};
  Json& provider = settings["provider"]["lockstep"];
  provider = {{"npm", "@ai-sdk/openai-compatible"}, {"name", "Lockstep"}};
  provider["options"]["baseURL"] = server.url + "/v1";
  if (server.has_key) provider["options"]["apiKey"] = fmt::format("{{env:{}}}", kKeyVariable);
  Json& model = provider["models"][server.model];
  model["limit"] = {{"context", server.context}, {"output", server.reply_tokens()}};
  model["modalities"] = {{"input", server.modalities}, {"output", Json::array({"text"})}};
  return dump_json(settings, 2) + "\n";
}

struct Agent {
  const char* name;
  std::string (*settings)(const Endpoint&);
  const char* advice;
};

constexpr Agent kAgents[] = {
    {"claude", claude_settings, "Run these lines in the shell that starts Claude Code."},
    {"codex", codex_settings, "Put this at the top of ~/.codex/config.toml."},
    {"opencode", opencode_settings, "Save this as opencode.json in your project."},
};

class Connect : public Command {
 public:
  void declare(Flags& flags) override {
    std::vector<std::string> names;
    for (const Agent& agent : kAgents) names.emplace_back(agent.name);
    flags.option("AGENT", agent_, "Whose settings to print").one_of(names).required();
    flags.option("--url", url_, "The server's address").value("URL");
  }

  int run() override {
    const Agent& agent = *std::ranges::find(kAgents, agent_, &Agent::name);
    write_stdout(agent.settings(ask_server(url_)));
    log_info("{}", agent.advice);
    return 0;
  }

 private:
  std::string agent_;
  std::string url_ = "http://127.0.0.1:8000";
};

const RegisterCommand<Connect> kRegistration("connect", "Print a coding agent's settings for a running server",
                                             {"lockstep connect codex", "lockstep connect claude"});

}  // namespace
}  // namespace lockstep
