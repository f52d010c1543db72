#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/shared_flags.h"
#include "hub/inventory.h"
#include "hub/settings.h"

namespace lockstep {
namespace {

void print_json(const std::vector<CachedModel>& models) {
  Json list = Json::array();
  for (const auto& [repository, folder, bytes, weights] : models) {
    list.push_back({{"model", repository}, {"bytes", bytes}, {"weights", weights}, {"folder", folder.string()}});
  }
  write_stdout(dump_json(list) + "\n");
}

void print_table(const std::vector<CachedModel>& models) {
  size_t width = 0;
  for (const CachedModel& model : models) width = std::max(width, model.repository.size());
  for (const CachedModel& model : models) {
    const std::string weights = model.weights.empty() ? "no safetensors or GGUF weights" : join(model.weights, ", ");
    const std::string line =
        fmt::format("{:<{}}  {:>9}  {}", model.repository, width, format_bytes(model.bytes), weights);
    write_stdout(escape_controls(line) + "\n");
  }
}

class List : public Command {
 public:
  void declare(Flags& flags) override { add_json_flag(flags, json_); }

  int run() override {
    const std::filesystem::path cache = hub_settings_from_environment().cache;
    const std::vector<CachedModel> models = cached_models(cache);
    json_ ? print_json(models) : print_table(models);
    uint64_t bytes = 0;
    for (const CachedModel& model : models) bytes += model.bytes;
    log_info("{} in {}", models.empty() ? "no models" : format_bytes(bytes), cache.string());
    return 0;
  }

 private:
  bool json_ = false;
};

const RegisterCommand<List> kRegistration("list", "List the downloaded models", {"lockstep list"});

}  // namespace
}  // namespace lockstep
