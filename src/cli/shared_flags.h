// The flags that several commands take, most of them made from the option tables.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "cli/flags.h"
#include "generate/options.h"
#include "generate/served_model.h"
#include "model/sampling_options.h"

namespace lockstep {

// MODEL alone, for a command that loads no weights.
Flag& add_model_argument(Flags& flags, std::string& model);

// `wanted` lists groups of the option table, or the names of single options.
void add_option_flags(Flags& flags, SessionOptions& options, std::initializer_list<std::string_view> wanted);

// These two declare MODEL, so call them before declaring other positional arguments.
// What loading needs: the device, memory and twin groups. Returns MODEL.
Flag& add_model_flags(Flags& flags, SessionOptions& options);
// Every group.
void add_session_flags(Flags& flags, SessionOptions& options);

void add_lora_flag(Flags& flags, SessionOptions& options);
// For a command whose requests name no model, and all get the adapter if there is one.
void require_one_lora(SessionOptions& options);

void add_sampling_flags(Flags& flags, SamplingOverrides& sampling);
void add_json_flag(Flags& flags, bool& json);

// --image-host and --image-folder
void add_image_access_flags(Flags& flags, ImageAccess& access);

}  // namespace lockstep
