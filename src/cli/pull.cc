#include "base/files.h"
#include "cli/command.h"
#include "hub/hub.h"
#include "session/download_checks.h"

namespace lockstep {
namespace {

class Pull : public Command {
 public:
  void declare(Flags& flags) override { flags.option("MODEL", reference_, "owner/repo[@revision][:quant]").required(); }

  int run() override {
    write_stdout(pull_model(reference_, loader_checks()) + "\n");
    return 0;
  }

 private:
  std::string reference_;
};

const RegisterCommand<Pull> kRegistration("pull", "Download or update a model and print its path",
                                          {"lockstep pull hf:HuggingFaceTB/SmolLM2-135M-Instruct",
                                           "lockstep pull hf:Qwen/Qwen3-8B-GGUF:Q4_K_M"});

}  // namespace
}  // namespace lockstep
