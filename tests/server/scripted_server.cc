// The server over a ScriptedModel, for tests/python/server. It takes a folder with a tokenizer and server.json,
// prints its URL, drains when it reads a line and stops when its input ends. With "as_serve" it
// lives and ends as `lockstep serve` does, and with "batch" it answers that file as `lockstep batch` does.
#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/field.h"
#include "base/files.h"
#include "base/sha256.h"
#include "batch/batch_runner.h"
#include "server/scripted_model.h"
#include "server/server.h"

namespace lockstep {
namespace {

ServerOptions read_options(const Field& settings) {
  ServerOptions options{.port = 0};
  if (settings["keys"]) options.keys = parse_api_keys(settings["keys"].string(), "keys", 0);
  for (const Field& origin : settings["origins"].items()) options.allowed_origins.push_back(origin.string());
  if (settings["stored_bytes"]) options.stored_response_bytes = settings["stored_bytes"].count_or(0);
  HttpLimits& limits = options.limits;
  limits.connections = settings["connections"].count_or(limits.connections);
  for (const auto& [name, bytes] : {std::pair{"body_bytes", &limits.body_bytes},
                                    {"all_bodies_bytes", &limits.all_bodies_bytes},
                                    {"unsent_bytes", &limits.unsent_bytes}}) {
    if (settings[name]) *bytes = settings[name].count_or(0);
  }
  for (const auto& [name, time] : {std::pair{"idle_ms", &limits.idle},
                                   {"request_ms", &limits.request},
                                   {"stall_ms", &limits.stall},
                                   {"keep_alive_ms", &limits.keep_alive}}) {
    if (settings[name]) *time = std::chrono::milliseconds(settings[name].count_or(0));
  }
  return options;
}

// Stands in for a tower: the token `placeholder` becomes a text that tells the image's size and digest.
ImageInput describe_images(const Tokenizer& tokenizer, const Field& placeholder) {
  if (!placeholder) return {};
  const TokenId token = tokenizer.find_added(placeholder.string()).value_or(0);
  const auto expand = [=](std::span<const std::shared_ptr<const Image>> images, int /*context*/, Request& request) {
    if (std::ranges::count(request.prompt, token) != std::ssize(images)) fail("images and placeholders differ");
    for (const auto& image : images) {
      const std::string digest = sha256_hex({reinterpret_cast<const char*>(image->rgb.data()), image->rgb.size()});
      const std::vector<TokenId> words =
          tokenizer.encode(fmt::format("[{}x{} {:.12}]", image->width, image->height, digest));
      request.prompt.insert(request.prompt.erase(std::ranges::find(request.prompt, token)), words.begin(), words.end());
    }
  };
  return {"", expand};
}

ImageAccess read_image_access(const Field& settings) {
  ImageAccess access{settings["image_hosts"].strings()};
  if (settings["image_folder"]) access.folder.emplace(settings["image_folder"].string());
  return access;
}

void serve(const std::filesystem::path& folder) {
  const Json json = read_json_file(folder / "server.json");
  const Field settings(json);
  const Tokenizer tokenizer = Tokenizer::load(folder);
  const ChatTemplate chat_template(tokenizer, settings["template"].string());
  ScriptedModel executor(tokenizer, folder, settings["context"].count_or(40'000), settings["sequences"].count_or(32));
  EngineOptions options{.queue_limit = settings["queue"].count_or(0)};
  options.speculation = settings["speculation"].boolean_or(true) ? Speculation::kAuto : Speculation::kOff;
  options.draft_length = settings["draft_length"].count_or(0);
  Engine engine(executor, options, "fp_scripted");
  const ServedModel model{
      .engine = engine,
      .tokenizer = tokenizer,
      .chat_template = chat_template,
      .name = "scripted",
      .defaults = {.stop_tokens = tokenizer.info().end_of_turn},
      .images = describe_images(tokenizer, settings["image_token"]),
      .image_access = read_image_access(settings),
  };
  if (settings["batch"]) {
    BatchOutput output((folder / "output.jsonl").string());
    run_batch(model, BatchInput(settings["batch"].string()), output, {});
    return;
  }
  Server server(read_options(settings));
  if (settings["as_serve"]) return serve_until_stopped(server, model, std::chrono::seconds(60));
  std::string line;
  write_stdout(server.url() + "\n");
  if (settings["load_on_input"]) std::getline(std::cin, line);
  server.serve(model);
  while (std::getline(std::cin, line)) server.begin_drain();
}

}  // namespace
}  // namespace lockstep

int main(int count, char** arguments) {
  if (count != 2) return 2;
  try {
    lockstep::serve(arguments[1]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
