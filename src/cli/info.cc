#include <nlohmann/json.hpp>
#include <optional>

#include "backend/factory/factory.h"
#include "base/files.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/shared_flags.h"
#include "model/fingerprint.h"
#include "model/pipeline/stage_plans.h"
#include "model/report.h"
#include "session/fingerprint.h"
#include "session/loaded_model.h"
#include "session/preview.h"

namespace lockstep {
namespace {

class InfoCommand : public Command {
 public:
  void declare(Flags& flags) override {
    add_model_flags(flags, options_);
    add_json_flag(flags, json_);
  }

  int run() override {
    ModelPreview preview = preview_model(options_);
    Model& model = preview.model;
    download_ = preview.bytes_to_download;
    // The description is useful even when the model turns out not to fit.
    if (!json_) write_stdout(report_text(model));
    if (!json_ && download_) write_stdout(fmt::format("Download     {}\n", format_bytes(*download_)));
    options_.backend = with_activations_for(model, options_.backend);
    options_.load.draft_head = true;
    BackendInfo first_device;
    const auto make = [&](const BackendOptions& options) {
      std::unique_ptr<Backend> backend = make_backend(options);
      if (first_device.name.empty()) first_device = backend->info();
      return backend;
    };
    try {
      const Deployment deployment = deploy_fitting_tower(model, options_.backend, options_.load, {make});
      BackendInfo device = first_device;
      device.hardware = deployment.hardware();
      const MemoryPlan plan = total_plan(model, deployment.stages);
      write_plan(model, plan, device);
      if (!json_) {
        write_stdout(fmt::format("Plan         {}\n", summarize(plan)));
        for (const std::string& line : deployment.describe_stages(model))
          write_stdout(fmt::format("{:13}{}\n", "", line));
        if (!download_) write_stdout(fmt::format("Fingerprint  {}\n", read_fingerprint(model, device)));
      }
    } catch (const DoesNotFit& error) {
      write_plan(model, error.smallest, first_device);
      throw;
    }
    return 0;
  }

 private:
  // The one figure that needs more than the headers.
  std::string read_fingerprint(const Model& model, const BackendInfo& device) const {
    const uint64_t weights_hash = scan_weights(model, options_.backend.threads);
    return fingerprint(model_hash(model, weights_hash, options_.load.kv_type, device), model);
  }

  void write_plan(const Model& model, const MemoryPlan& plan, const BackendInfo& device) const {
    const int bits = options_.backend.activation_bits;
    if (json_) {
      Json report = report_json(model, plan, device, download_ ? "" : read_fingerprint(model, device));
      if (download_) report["fingerprint"] = nullptr;
      report["download_bytes"] = download_.value_or(0);
      report["activation_bits"] = bits;
      report["quantized_for_8_bit_activations"] = is_quantized_for_fp8_inputs(model);
      return write_stdout(dump_json(report) + "\n");
    }
    std::string cache = format_bytes(plan.page_bytes / kPageTokens) + " a token";
    if (plan.slot_bytes > 0) cache += ", and " + format_bytes(plan.slot_bytes) + " a sequence";
    write_stdout(fmt::format("Device       {} ({})\nCache        {}\n", device.name, device.hardware, cache));
    if (bits < 16) write_stdout(fmt::format("Activations  {} bits; --activations 16 leaves them unquantised\n", bits));
  }

  SessionOptions options_;
  bool json_ = false;
  std::optional<uint64_t> download_;  // the bytes of a model that is still on the hub
};

const RegisterCommand<InfoCommand> kRegistration("info", "Describe a model and the memory it needs",
                                                 {"lockstep info model.gguf --context 32768",
                                                  "lockstep info hf:Qwen/Qwen3-8B-GGUF:Q4_K_M",
                                                  "lockstep info bench/configs/Qwen3.5-9B.json --format nvfp4"});

}  // namespace
}  // namespace lockstep
