#include "model/files/pooling_settings.h"

#include <array>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "formats/untrusted.h"
#include "model/family.h"
#include "model/files/gguf_keys.h"

namespace lockstep {
namespace {

using Head = Pooling::Head;

constexpr int kMaxLabels = 1 << 16;
// By the value of GGUF's pooling_type.
constexpr std::array kGgufPoolings = {"none", "mean", "cls", "last", "rank"};
constexpr int kGgufLastToken = 3;

// The same layers under another head have the family's `model_type` too.
Head head_of(const Field& config, const std::string& architecture, const Family& family) {
  const std::string_view stem = family.transformers_class.substr(0, family.transformers_class.rfind("For"));
  // Sharded training saves the name with a prefix.
  const std::string name = to_lower(architecture.starts_with("FSDP") ? architecture.substr(4) : architecture);
  const auto is = [&](std::string_view ending) {
    return name == to_lower(stem).append(ending) || name == to_lower(stem).append("text").append(ending);
  };
  if (is("forcausallm") || is("forconditionalgeneration")) return Head::kLanguageModel;
  if (is("forsequenceclassification")) return Head::kClassifier;
  if (is("model")) return Head::kNone;
  config.refuse(
      "\"architectures\" names {}, which is not supported; of this family, {}, {}ForSequenceClassification "
      "and {}Model are",
      quote(architecture), family.transformers_class, stem, stem);
}

std::vector<std::string> read_labels(const Field& config) {
  const auto named = config["id2label"].members(kMaxLabels);
  std::vector<std::string> labels(named.empty() ? config["num_labels"].count(kMaxLabels, 2) : named.size());
  for (size_t index = 0; index < labels.size(); ++index) labels[index] = fmt::format("LABEL_{}", index);
  for (const auto& [key, label] : named) {
    const auto index = whole_number(key);
    if (!index || *index >= std::ssize(labels)) config["id2label"].refuse("must number its labels from 0");
    labels[*index] = label.string();
  }
  return labels;
}

// A class of PyTorch's, as sentence-transformers names it.
void read_activation(const Field& name, Pooling& pooling) {
  if (!name) return;
  if (!name.string().ends_with(".Sigmoid") && !name.string().ends_with(".Identity")) {
    name.refuse("is {}, but only Sigmoid and Identity are supported", quote(name.string()));
  }
  pooling.activation = name.string().ends_with(".Sigmoid") ? Pooling::Activation::kSigmoid : Pooling::Activation::kNone;
}

void read_classifier(const Field& config, Pooling& pooling) {
  pooling.labels = read_labels(config);
  if (config.has("pad_token_id")) pooling.pad_token = config["pad_token_id"].integer_or(0);
  pooling.activation = pooling.labels.size() > 1 ? Pooling::Activation::kSoftmax : Pooling::Activation::kSigmoid;
  read_activation(config["sentence_transformers"]["activation_fn"], pooling);
  config["sentence_transformers"].ignore({"version"});
  if (!config.has("problem_type")) return;
  const std::string problem =
      config["problem_type"].one_of({"regression", "single_label_classification", "multi_label_classification"});
  if (problem == "regression") pooling.activation = Pooling::Activation::kNone;
  if (problem == "multi_label_classification") pooling.activation = Pooling::Activation::kSigmoid;
}

// Older files have a switch for each mode, and mean pooling if none is on.
void check_pooling_mode(const Field& file) {
  std::vector<std::string> modes = file["pooling_mode"].strings();
  for (const char* mode :
       {"cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"}) {
    const bool is_on = file[fmt::format("pooling_mode_{}", mode)].boolean_or(false);
    if (is_on && !file.has("pooling_mode")) modes.emplace_back(mode);
  }
  if (modes.empty()) modes.emplace_back("mean");
  if (modes != std::vector<std::string>{"lasttoken"}) {
    file.refuse("pooling by {} is not supported; only lasttoken is", quote(join(modes, " and ")));
  }
  // The last token is the same whether or not a prompt's tokens count.
  file.ignore({"word_embedding_dimension", "embedding_dimension", "include_prompt"});
  file.refuse_unknown_keys();
}

void read_logit_score(const Field& file, Model& model) {
  const auto token = [&](const char* key) {
    if (!file.has(key)) file.refuse("a score without \"{}\" is not supported", key);
    return static_cast<TokenId>(file[key].integer_or(0, 0, model.description.vocabulary - 1));
  };
  model.pooling.yes_no = {token("true_token_id"), token("false_token_id")};
  file["module_input_name"].expect(R"("causal_logits")");
  file.refuse_unknown_keys();
}

void check_transformer_module(const Field& file, Head head) {
  file["do_lower_case"].expect("false");
  if (head == Head::kNone && file["modality_config"].json().contains("message")) {
    file.refuse("\"modality_config\" puts the texts to embed through the chat template, which is not supported");
  }
  // A longer text is read whole, up to the context.
  file.ignore({"max_seq_length", "transformer_task", "modality_config", "module_output_name", "unpad_inputs"});
  file.refuse_unknown_keys();
}

void read_model_settings(const Field& file, Model& model) {
  Pooling& pooling = model.pooling;
  if (const Field name = file["default_prompt_name"]) pooling.default_prompt = file["prompts"][name.string()].string();
  pooling.dimensions = file["truncate_dim"].count_or_zero(model.description.hidden);
  if (pooling.head == Head::kClassifier) read_activation(file["activation_fn"], pooling);
}

}  // namespace

void drop_lm_head(Head head, Model& model) {
  model.pooling.head = head;
  model.description.tied_embeddings = true;
  model.description.drop_draft();
}

void read_head(const Field& config, Model& model) {
  for (const std::string& name : config["architectures"].strings()) {
    const Head head = head_of(config, name, *model.description.family);
    if (head != Head::kLanguageModel) drop_lm_head(head, model);
  }
  if (model.pooling.head == Head::kClassifier) read_classifier(config, model.pooling);
}

void read_gguf_pooling(GgufKeyReader& header, Model& model) {
  const std::string key = header.use("pooling_type");
  const int64_t type = header.metadata.find_integer(key).value_or(0);
  if (type == kGgufLastToken) return drop_lm_head(Head::kNone, model);
  if (type == 0) return;
  fail(
      "{}: {} asks for {} pooling, but of GGUF files only last-token embeddings are supported; for a reranker or a "
      "classifier, use its folder",
      model.path, key, type > 0 && type < std::ssize(kGgufPoolings) ? kGgufPoolings.at(type) : "unknown");
}

void write_gguf_pooling(const Pooling& pooling, GgufKeyWriter& header) {
  if (pooling == Pooling{.head = Head::kNone}) return header.integer("pooling_type", kGgufLastToken);
  if (pooling != Pooling{}) fail<UsageError>("GGUF cannot hold the pooling settings of {}", pooling.summary());
}

void read_sentence_transformers(const std::filesystem::path& folder, Model& model) {
  const Field list(Json{{"modules", read_json_file(folder / "modules.json")}}, (folder / "modules.json").string());
  std::vector<std::string> kinds;
  for (const Field& module : list["modules"].items()) {
    const std::string& type = module["type"].string();
    const std::string& kind = kinds.emplace_back(type.substr(type.rfind('.') + 1));
    const std::filesystem::path place = module["path"].string_or("");
    if (!type.starts_with("sentence_transformers.") ||
        (kind != "Transformer" && kind != "Pooling" && kind != "Normalize" && kind != "LogitScore")) {
      list.refuse("the module {} is not supported; Transformer, Pooling, Normalize and LogitScore are", quote(type));
    }
    if (place.has_parent_path() || place == ".." || (kind == "Transformer" && !place.empty())) {
      list.refuse("the module {} cannot lie in {}", kind, quote(place.string()));
    }
    if (kind == "Pooling") check_pooling_mode(Field::read(folder / place / "config.json"));
    if (kind == "LogitScore") read_logit_score(Field::read(folder / place / "config.json"), model);
  }

  const std::string chain = join(kinds, ", ");
  const Head head = model.pooling.head;
  if (head != Head::kClassifier && (chain == "Transformer, Pooling" || chain == "Transformer, Pooling, Normalize")) {
    drop_lm_head(Head::kNone, model);
    model.pooling.normalize = kinds.back() == "Normalize";
  } else if (head == Head::kNone || chain != (head == Head::kClassifier ? "Transformer" : "Transformer, LogitScore")) {
    list.refuse("the modules [{}] are not supported on {}", chain, model.pooling.summary());
  }
  if (const auto file = folder / "sentence_bert_config.json"; exists(file)) {
    check_transformer_module(Field::read(file), model.pooling.head);
  }
  if (const auto file = folder / "config_sentence_transformers.json"; exists(file)) {
    read_model_settings(Field::read(file), model);
  }
}

}  // namespace lockstep
