// POST /v1/embeddings, /classify and /v1/rerank
#include <algorithm>
#include <numeric>

#include "base/text_encoding.h"
#include "protocols/pooling/pooling_call.h"

namespace lockstep {

using Values = std::vector<std::vector<float>>;

ApiAnswer create_embeddings(const ApiCall& call) {
  const Field format = call.body["encoding_format"];
  const bool in_base64 = format && format.one_of({"float", "base64"}) == "base64";
  return plan_pooling(call, PoolingTask::kEmbed, "embd", [in_base64](JsonWriter& json, const Values& embeddings) {
    json.field("object", "list").array("data");
    for (size_t index = 0; index < embeddings.size(); ++index) {
      const std::vector<float>& embedding = embeddings[index];
      const std::string_view bytes(reinterpret_cast<const char*>(embedding.data()), embedding.size() * sizeof(float));
      json.object().field("object", "embedding").field("index", index);
      (in_base64 ? json.field("embedding", encode_base64(bytes)) : json.list("embedding", embedding)).end();
    }
    json.end();
  });
}

ApiAnswer classify_inputs(const ApiCall& call) {
  const auto write = [&labels = call.model.pooling.labels](JsonWriter& json, const Values& classes) {
    json.field("object", "list").array("data");
    for (size_t index = 0; index < classes.size(); ++index) {
      const std::vector<float>& values = classes[index];
      json.object().field("index", index).field("label", labels[std::ranges::max_element(values) - values.begin()]);
      json.list("probs", values).field("num_classes", values.size()).end();
    }
    json.end();
  };
  return plan_pooling(call, PoolingTask::kClassify, "classify", write);
}

ApiAnswer rerank_documents(const ApiCall& call) {
  const size_t top_n = call.body["top_n"].count_or(0);
  // The response is written after the body has gone.
  std::vector<std::string> texts;
  if (const Field documents = call.body["documents"]; documents && call.body["return_documents"].boolean_or(true)) {
    for (const Field& item : documents.is_string() ? std::vector{documents} : documents.items()) {
      texts.push_back((item.is_object() ? item["text"] : item).string());
    }
  }
  const auto write = [top_n, texts = std::move(texts)](JsonWriter& json, const Values& scores) {
    std::vector<size_t> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return scores[index][0]; });
    if (top_n > 0) order.resize(std::min(top_n, order.size()));
    json.array("results");
    for (const size_t index : order) {
      json.object().field("index", index).field("relevance_score", scores[index][0]);
      if (!texts.empty()) json.object("document").field("text", texts[index]).end();
      json.end();
    }
    json.end();
  };
  return plan_pooling(call, PoolingTask::kRerank, "rerank", write);
}

}  // namespace lockstep
