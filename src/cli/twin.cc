#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/command.h"
#include "formats/recipes.h"
#include "model/cost.h"
#include "model/twin/twin_files.h"

namespace lockstep {
namespace {

class TwinCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.option("CONFIG", config_, "A config.json, or a folder that holds one").required();
    flags.option("--format", options_.format, "How the weights are stored").one_of(twin_formats()).required();
    flags
        .option("-o,--output", output_, "A .gguf file, or a folder for safetensors (default: here, named after CONFIG)")
        .value("FILE");
    flags.option("--layers", options_.layers, "Keep only the first N layers").range(0);
    flags.option("--seed", options_.seed, "Chooses the weights");
    flags.toggle("--dequantize", dequantize_, "Store the same values as F32, for programs that cannot read the format");
  }

  int run() override {
    const Model model = open_twin(config_, options_);
    if (output_.empty()) {
      output_ = fmt::format("{}-{}{}", model.name, options_.format,
                            find_twin_format(options_.format).fits_gguf() ? ".gguf" : "");
    }
    log_info("{}: {} parameters, {} in {}", model.name, parameter_count(model),
             format_bytes(stored_weight_bytes(model)), options_.format);
    write_twin(config_, options_, output_, dequantize_);
    write_stdout(output_ + "\n");
    return 0;
  }

 private:
  std::string config_;
  std::string output_;
  TwinOptions options_;
  bool dequantize_ = false;
};

const RegisterCommand<TwinCommand> kRegistration(
    "twin", "Write a model of real size with random weights",
    {"lockstep twin bench/configs/Qwen3-8B.json --format q4_k_m -o twin.gguf",
     "lockstep twin bench/configs/Qwen3.5-9B.json --format fp8 --layers 4 -o twin"});

}  // namespace
}  // namespace lockstep
