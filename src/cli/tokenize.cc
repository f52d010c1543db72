#include <fmt/format.h>

#include "base/error.h"
#include "base/files.h"
#include "cli/command.h"
#include "cli/shared_flags.h"
#include "hub/hub.h"
#include "text/tokenizer.h"

namespace lockstep {
namespace {

class Tokenize : public Command {
 public:
  void declare(Flags& flags) override {
    add_model_argument(flags, model_);
    flags.option("TEXT", text_, "The text to tokenize").may_be_empty();
    flags.option("--file", file_, "Read the text from a file, or - for standard input").value("FILE");
    flags.toggle("--no-special", special_, "Add no BOS or EOS token, and read control tokens as plain text", false);
    flags.toggle("--keep-line-ends", keep_line_ends_, "Leave the file's CRLF and CR as they are");
  }

  int run() override {
    if (text_.has_value() == file_.has_value()) fail<UsageError>("give either TEXT or --file");
    const std::string text =
        text_ ? *text_ : read_text_file(*file_, keep_line_ends_ ? LineEnds::kKeep : LineEnds::kNormalise);
    const Tokenizer tokenizer = Tokenizer::load(resolve_model(model_, HubFiles::kTextOnly));
    write_stdout(fmt::format("[{}]\n", fmt::join(tokenizer.encode(text, {special_, special_}), ", ")));
    return 0;
  }

 private:
  std::string model_;
  std::optional<std::string> text_;
  std::optional<std::string> file_;
  bool special_ = true;
  bool keep_line_ends_ = false;
};

const RegisterCommand<Tokenize> kRegistration("tokenize", "Print the token ids of a text",
                                              {"lockstep tokenize model.gguf \"Hello there\"",
                                               "lockstep tokenize model.gguf --file notes.txt --no-special"});

}  // namespace
}  // namespace lockstep
