#include <algorithm>
#include <filesystem>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/shared_flags.h"
#include "model/files/generation_settings.h"
#include "model/files/gguf.h"
#include "model/fingerprint.h"
#include "model/sublayers/mla.h"
#include "session/loaded_model.h"
#include "text/bpe/gguf_vocabulary.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// llama.cpp takes no tensor scale for an embedding or the MTP head. The decay and write gates are tiny, and sensitive.
bool avoids_nvfp4(const ModelDescription& description, const TensorSpec& spec) {
  return spec.use == Use::kEmbedding || spec.use == Use::kGate || spec.layer == description.draft_index();
}

bool has_mla(const ModelDescription& description) {
  return std::ranges::any_of(description.branches<Mla>(Place::kMixer), [](const Mla* mla) { return mla != nullptr; });
}

class Quantize : public Command {
 public:
  void declare(Flags& flags) override {
    add_model_argument(flags, model_);
    flags.option("--format", format_, "How the weights are stored").one_of(quantize_formats()).required();
    flags.option("-o,--output", output_, "The .gguf file to write (default: here, named after MODEL)").value("FILE");
    flags.option("--threads", threads_, "CPU threads (default: one per core)").range(0, 1024);
  }

  int run() override {
    const Model model = find_model({.model = model_, .tower = {.images = false}});
    choose_output(model);
    scan_weights(model, threads_);  // FP8's NaN codes would be written as numbers
    const GgufRecipe recipe = find_twin_format(format_).recipe;
    GgufMetadata metadata = gguf_settings(model);
    metadata.set_integer("general.file_type", gguf_file_type(recipe));
    add_gguf_vocabulary(model.path, model.description.vocabulary, model.generation.stop_tokens, metadata,
                        model.pooling.generates());
    write_gguf_generation_settings(model.generation, metadata);
    log_info("{} ({}) to {}", model.name, model.format, format_);
    if (recipe.type == DType::kNvfp4 && has_mla(model.description)) {
      log_warning(
          "llama.cpp takes no NVFP4 tensor scales for this family and will refuse the file; for it, use q4_k_m");
    }
    const auto type_of = [&](const TensorSpec& spec) {
      const bool is_spared = recipe.type == DType::kNvfp4 && avoids_nvfp4(model.description, spec);
      return gguf_type(is_spared ? GgufRecipe{DType::kQ8_0} : recipe, model.description, spec);
    };
    write_gguf_model(model, metadata, type_of, output_, threads_);
    log_info("wrote {}", format_bytes(fs::file_size(output_)));
    write_stdout(output_ + "\n");
    return 0;
  }

 private:
  void choose_output(const Model& model) {
    if (output_.empty()) output_ = fmt::format("{}-{}.gguf", fs::path(model.name).filename().string(), format_);
    if (!output_.ends_with(".gguf")) fail<UsageError>("the output must be a .gguf file, not {}", output_);
    if (std::error_code error; fs::equivalent(output_, model.path, error)) {
      fail<UsageError>("{} is the model itself; name another output", output_);
    }
  }

  std::string model_;
  std::string format_;
  std::string output_;
  int threads_ = 0;
};

const RegisterCommand<Quantize> kQuantize("quantize", "Convert a model to a GGUF file in another weight format",
                                          {"lockstep quantize hf:HuggingFaceTB/SmolLM2-135M-Instruct --format q4_k_m",
                                           "lockstep quantize ./Qwen3.5-9B --format nvfp4 -o qwen3.5-9b.gguf"});

}  // namespace
}  // namespace lockstep
