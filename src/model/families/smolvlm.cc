// SmolVLM and Idefics3: a Llama beside a vision tower. GGUF files hold the decoder as a Llama.
#include "model/families/common.h"

namespace lockstep {
namespace {

ModelDescription describe(const Field& config) {
  // Left from the training code. transformers builds a plain Llama whatever they say.
  config["use_resampler"].expect("false");
  config["qk_layer_norms"].expect("false");
  config.ignore({"perceiver_config", "pixel_shuffle_factor"});
  return gguf_family("llama", config.source()).describe(config);
}

constexpr Family kSmolVlm{.name = "SmolVLM",
                          .model_type = "idefics3",
                          .transformers_class = "Idefics3ForConditionalGeneration",
                          .describe = describe,
                          .gguf_architecture = "llama",
                          .write_gguf = write_gguf_swiglu_layers,
                          .text_model_type = "llama"};

Family second_version() {
  Family family = kSmolVlm;
  family.name = "SmolVLM2";
  family.model_type = "smolvlm";
  family.transformers_class = "SmolVLMForConditionalGeneration";
  return family;
}

const RegisterFamily kFirst(kSmolVlm);
const RegisterFamily kSecond(second_version());

}  // namespace
}  // namespace lockstep
