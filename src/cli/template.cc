#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "cli/command.h"
#include "hub/hub.h"
#include "text/chat/prompt_renderer.h"

namespace lockstep {
namespace {

class RenderTemplate : public Command {
 public:
  void declare(Flags& flags) override {
    flags.option("MODEL", source_, "A GGUF file, a Hugging Face folder, owner/repo[:quant] or a .jinja file")
        .required()
        .value("FILE");
    flags
        .option("--request", request_, "A JSON object whose keys are the template's variables, or - for standard input")
        .required()
        .value("FILE");
    flags.option("--time", time_, "The time that templates see, in seconds since 1970 (default: now)")
        .range(0, 100'000'000'000);
  }

  int run() override {
    const Json variables = read_json_file(request_);
    if (!variables.is_object()) fail("{} must hold a JSON object, such as {{\"messages\": [...]}}", request_);
    std::optional<Tokenizer> tokenizer;
    const std::string extension = std::filesystem::path(source_).extension();
    if (extension != ".jinja" && extension != ".jinja2" && extension != ".j2") {
      tokenizer = Tokenizer::load(resolve_model(source_, HubFiles::kTextOnly));
    }
    const std::string text = tokenizer ? own_template(tokenizer->info(), variables) : read_text_file(source_);
    std::string prompt;
    try {
      const PromptRenderer renderer(text, tokenizer ? &*tokenizer : nullptr);
      prompt = renderer.render({.variables = &variables, .now = time_.value_or(std::time(nullptr))}).str();
    } catch (const Error& error) {
      fail("{}: {}", source_, error.what());
    }
    write_stdout(prompt);
    return 0;
  }

 private:
  std::string own_template(const TokenizerInfo& info, const Json& variables) const {
    const bool has_tools = variables.contains("tools") && !variables["tools"].is_null();
    if (has_tools && !info.tool_chat_template.empty()) return info.tool_chat_template;
    if (info.chat_template.empty()) fail("{} has no chat template", source_);
    return info.chat_template;
  }

  std::string source_;
  std::string request_;
  std::optional<int64_t> time_;
};

const RegisterCommand<RenderTemplate> kRegistration("template", "Print the prompt that a chat template renders",
                                                    {"lockstep template model.gguf --request request.json",
                                                     "lockstep template chat.jinja --request request.json"});

}  // namespace
}  // namespace lockstep
