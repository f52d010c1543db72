#include "base/log.h"
#include "base/units.h"
#include "cli/command.h"
#include "hub/inventory.h"
#include "hub/reference.h"
#include "hub/settings.h"

namespace lockstep {
namespace {

class Remove : public Command {
 public:
  void declare(Flags& flags) override { flags.option("MODEL", model_, "owner/repo[@revision][:quant]").required(); }

  int run() override {
    const HubReference reference = parse_hub_reference(model_);
    // Either could be an unset shell variable, and would widen the name to the whole repository.
    if (model_.ends_with(':') || model_.ends_with('@')) fail<UsageError>("'{}' ends too early", model_);
    const bool names_revision = model_.find('@') != std::string::npos || reference.revision != HubReference().revision;
    const uint64_t freed = remove_cached_model(hub_settings_from_environment().cache, reference, names_revision);
    log_info("Removed {}, which frees {}", model_, format_bytes(freed));
    return 0;
  }

 private:
  std::string model_;
};

const RegisterCommand<Remove> kRegistration("rm", "Delete a downloaded model, or one of its quants",
                                            {"lockstep rm HuggingFaceTB/SmolLM2-135M-Instruct",
                                             "lockstep rm Qwen/Qwen3-8B-GGUF:Q4_K_M"});

}  // namespace
}  // namespace lockstep
