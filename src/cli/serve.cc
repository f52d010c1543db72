#include <sys/resource.h>

#include <chrono>
#include <optional>
#include <utility>

#include "base/files.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/shared_flags.h"
#include "server/server.h"

namespace lockstep {
namespace {

constexpr int kDefaultQueueLimit = 1024;

// The usual soft limit of 1,024 descriptors is below the server's limit on connections.
void allow_all_descriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

class Serve : public Command {
 public:
  Serve() {
    session_options_.engine.queue_limit = kDefaultQueueLimit;
    session_options_.load.host_cache_bytes = serving_host_cache_bytes();
  }

  void declare(Flags& flags) override {
    flags.option("--host", options_.host, "The address to listen on; 0.0.0.0 is every interface").value("ADDRESS");
    flags.option("--port", options_.port, "The port to listen on; 0 picks a free one").range(0, 65535);
    flags.option("--served-name", name_, "The model's name; without adapters, requests may give any").value("NAME");
    flags.option("--queue-limit", session_options_.engine.queue_limit, "Waiting requests beyond these get a 429")
        .range(1);
    flags.option("--drain-seconds", drain_seconds_, "How long replies may go on after SIGTERM").range(0);
    const auto set_stored = [this](const std::string& text) { options_.stored_response_bytes = parse_bytes(text); };
    flags.custom("--stored-responses", "SIZE", set_stored, "Memory for what /v1/responses stores; 0 stores nothing")
        .shown_default = format_bytes(options_.stored_response_bytes);
    flags.heading("Access");
    flags.option("--api-key", keys_, "Require this key; may be repeated").value("KEY");
    flags.option("--api-key-file", key_files_, "Require one of these keys: one per line, with an optional rate limit")
        .value("FILE");
    flags.option("--rate-limit", rate_limit_, "Sequences per minute for each key with no limit of its own").range(1);
    flags.toggle("--public-metrics", options_.public_metrics, "Answer /metrics without a key");
    flags.option("--allow-origin", options_.allowed_origins, "Let pages from this origin call; * allows all")
        .value("ORIGIN");
    flags.option("--allow-host", options_.allowed_hosts, "With no key, also answer under this name; * allows all")
        .value("NAME");
    add_image_access_flags(flags, image_access_);
    flags.heading("Training");
    flags.option("--weights-folder", weights_folder_, "Add the admin routes, which read weights in this folder alone")
        .value("DIR");
    flags.option("--admin-key", admin_keys_, "Require this key for the admin routes; may be repeated").value("KEY");
    flags.option("--admin-key-file", admin_key_files_, "Require one of these keys for them, one per line")
        .value("FILE");
    flags.heading();
    add_session_flags(flags, session_options_);
  }

  int run() override {
    read_keys();
    std::optional<ConfinedFolder> weights_folder = open_weights_folder();
    allow_all_descriptors();
    // The server listens first, so that probes are answered during the load, yet must stop before the model goes.
    std::optional<Session> session;
    std::unique_ptr<ServedModel> model;
    Server server(options_);
    session.emplace(session_options_);
    model.reset(new ServedModel(served_model(*session, name_)));
    model->weights_folder = std::move(weights_folder);
    model->image_access = image_access_;
    serve_until_stopped(server, *model, std::chrono::seconds(drain_seconds_));
    return 0;
  }

 private:
  void read_keys() {
    for (const std::string& file : key_files_) {
      for (const ApiKey& key : parse_api_keys(read_text_file(file), file, rate_limit_)) options_.keys.push_back(key);
    }
    for (const std::string& key : keys_) options_.keys.push_back({key, rate_limit_});
    if (rate_limit_ > 0 && options_.keys.empty()) fail<UsageError>("--rate-limit counts per key: add --api-key");
  }

  std::optional<ConfinedFolder> open_weights_folder() {
    for (const std::string& file : admin_key_files_) {
      for (const ApiKey& key : parse_api_keys(read_text_file(file), file, 0)) options_.admin_keys.push_back(key);
    }
    for (const std::string& key : admin_keys_) options_.admin_keys.push_back({key});
    options_.has_admin_routes = !weights_folder_.empty();
    if (!options_.has_admin_routes) {
      if (!options_.admin_keys.empty()) fail<UsageError>("an admin key is for the routes that --weights-folder adds");
      return std::nullopt;
    }
    if (!options_.keys.empty() && options_.admin_keys.empty()) {
      fail<UsageError>("with API keys, --weights-folder needs --admin-key or --admin-key-file");
    }
    session_options_.load.enable_lora = true;
    return ConfinedFolder(weights_folder_);
  }

  SessionOptions session_options_;
  ServerOptions options_;
  ImageAccess image_access_;
  std::string name_;
  std::vector<std::string> keys_;
  std::vector<std::string> key_files_;
  std::string weights_folder_;
  std::vector<std::string> admin_keys_;
  std::vector<std::string> admin_key_files_;
  int rate_limit_ = 0;
  int drain_seconds_ = 120;
};

const RegisterCommand<Serve> kRegistration("serve", "Serve the OpenAI and Anthropic APIs and a chat page",
                                           {"lockstep serve hf:HuggingFaceTB/SmolLM2-135M-Instruct",
                                            "lockstep serve model.gguf --host 0.0.0.0 --api-key-file keys.txt"});

}  // namespace
}  // namespace lockstep
