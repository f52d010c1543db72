// The routes that change what a server serves. They exist only with a weights folder, and need the admin key.
#pragma once

#include <filesystem>
#include <string_view>

#include "protocols/routes.h"

namespace lockstep {

// Null if no such route has this path. Its answer may block: it runs on a thread that no other kind of request needs.
const ApiRoute* find_admin_route(std::string_view path);

// The subfolder of the weights folder that a field names. Throws InvalidField.
std::filesystem::path read_folder(const ApiCall& call, const Field& field);

ApiAnswer update_weights(const ApiCall& call);
ApiAnswer update_weight_version(const ApiCall& call);
ApiAnswer describe_weights(const ApiCall& call);
ApiAnswer reset_prefix_cache(const ApiCall& call);
ApiAnswer pause_generation(const ApiCall& call);
ApiAnswer resume_generation(const ApiCall& call);
ApiAnswer tell_if_paused(const ApiCall& call);
ApiAnswer go_to_sleep(const ApiCall& call);
ApiAnswer wake_up(const ApiCall& call);
ApiAnswer tell_if_sleeping(const ApiCall& call);

ApiAnswer load_lora_adapter(const ApiCall& call);
// The same, but `load_inplace` is on unless the body turns it off.
ApiAnswer replace_lora_adapter(const ApiCall& call);
ApiAnswer unload_lora_adapter(const ApiCall& call);

}  // namespace lockstep
