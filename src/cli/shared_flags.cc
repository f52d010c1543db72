#include "cli/shared_flags.h"

#include "session/loaded_model.h"

namespace lockstep {

Flag& add_model_argument(Flags& flags, std::string& model) {
  return flags.option("MODEL", model, "A GGUF file, a Hugging Face folder, or hf:owner/repo[:quant]").required();
}

void add_backend_flags(Flags& flags, BackendOptions& options) {
  flags.heading("Device");
  Flag& device = flags.custom(
      "--device", "NAME", [&options](const std::string& name) { select_device(name, options); },
      "Where the model runs; cuda:N names a GPU");
  device.choices = device_names();
  device.checks_choices = false;
  device.default_text = "auto";
  flags.option("--threads", options.threads, "CPU threads (default: one per core)").range(0, 1024);
  flags.choice("--instruction-set", options.instruction_set,
               {{"best", InstructionSet::kBest},
                {"portable", InstructionSet::kPortable},
                {"avx2", InstructionSet::kAvx2},
                {"avx512", InstructionSet::kAvx512}},
               "CPU kernels to use; all give the same bits");
  flags.heading();
}

Flag& add_model_flags(Flags& flags, ModelOptions& options) {
  Flag& model = add_model_argument(flags, options.model);
  add_backend_flags(flags, options.backend);

  flags.heading("Memory");
  LoadOptions& load = options.load;
  flags.option("--context", load.context, "Most tokens in a sequence (default: fitted to free memory)").range(0);
  flags.option("--max-sequences", load.max_sequences, "Most sequences at once (default: fitted too)").range(0);
  flags.choice("--kv-cache", load.kv_type, {{"16", KvType::k16Bit}, {"8", KvType::k8Bit}},
               "Bits per cached key or value; changes the results");
  flags.choice("--activations", options.backend.activation_bits, {{"16", 16}, {"8", 8}, {"4", 4}},
               "On a GPU, 8 gives FP8 matrices FP8 inputs, and 4 also NVFP4 ones NVFP4; changes the results");
  flags.bytes("--memory-limit", load.memory_limit, "Most memory to use on the device, such as 12GB");
  flags.bytes("--pinned-limit", load.pinned_limit, "Most host memory for experts; if they need more, they go to disk");

  flags.heading("Random weights, when MODEL is a config.json");
  flags.option("--format", options.twin.format, "Weight format, such as bf16, q4_k_m or nvfp4").value("NAME");
  flags.option("--layers", options.twin.layers, "Keep only the first N layers").range(0);
  flags.heading();
  return model;
}

void add_json_flag(Flags& flags, bool& json) { flags.toggle("--json", json, "Print the result as JSON"); }

}  // namespace lockstep
