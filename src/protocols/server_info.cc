// What trainers ask of a server before they use it, in the shape of vLLM's settings.
#include "generate/adapters.h"
#include "protocols/json_writer.h"
#include "protocols/routes.h"

namespace lockstep {

ApiAnswer describe_server(const ApiCall& call) {
  const ServedModel& model = call.model;
  JsonWriter json;
  json.object().object("vllm_config");
  json.object("model_config").field("served_model_name", model.name).field("max_model_len", model.engine.context());
  json.field("logprobs_mode", model.defaults.processed_logprobs ? "processed_logprobs" : "raw_logprobs");
  json.field("return_sampling_mask", model.defaults.keep_sampling_mask);
  json.field("enable_return_routed_experts", model.defaults.routed_experts_from.has_value());
  json.field("max_logprobs", kMaxTopLogprobs).end();
  if (const AdapterRegistry* adapters = adapters_of(model)) {
    json.object("lora_config").field("max_loras", adapters->load_options().max_loras);
    json.field("max_lora_rank", adapters->load_options().max_lora_rank).end();
  } else {
    json.null("lora_config");
  }
  json.object("parallel_config").field("data_parallel_size", 1).field("tensor_parallel_size", 1).end();
  json.object("scheduler_config").field("max_num_seqs", model.engine.max_sequences()).end();
  // Weights arrive as files, never over NCCL.
  json.null("weight_transfer_config").end();
  return json.field("system_fingerprint", model.fingerprint()).finish();
}

}  // namespace lockstep
