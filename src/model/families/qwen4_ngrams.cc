#include "model/families/qwen4_ngrams.h"

#include <algorithm>
#include <array>
#include <set>
#include <string>

#include "formats/random_blocks.h"
#include "model/sublayers/gated_streams.h"

namespace lockstep {
namespace {

constexpr int kMaxOrder = 8;
constexpr int kMaxNgramHeads = 64;
constexpr int kMaxShards = 1 << 16;

// The three lists that make the hash. A GGUF header passes them on under keys of our own.
struct HashList {
  std::vector<uint64_t> NgramShape::*member;
  const char* buffer;
  const char* gguf_key;
  const char* config_key;
};
constexpr std::array kHashLists = std::to_array<HashList>({
    {&NgramShape::multipliers, "layer_multipliers", "ple.layer_multipliers", "_ngram_multipliers"},
    {&NgramShape::head_rows, "ngram_heads_vocab_sizes", "ple.head_vocab_sizes", "_ngram_head_rows"},
    {&NgramShape::first_rows, "ngram_heads_offsets", "ple.head_offsets", "_ngram_first_rows"},
});

// Odd numbers from SplitMix64, small enough that their products with a token stay below 2^63.
std::vector<uint64_t> draw_multipliers(uint64_t state, int order, int vocabulary) {
  const uint64_t bound = std::max<uint64_t>(INT64_MAX / vocabulary / 2, 1);
  std::vector<uint64_t> multipliers(order);
  RandomBits random = RandomBits::from_state(state);
  random.next();
  for (uint64_t& multiplier : multipliers) multiplier = 2 * (random.next() % bound) + 1;
  return multipliers;
}

uint64_t next_prime(uint64_t after) {
  for (uint64_t number = std::max<uint64_t>(after + 1, 2);; ++number) {
    uint64_t divisor = 2;
    while (divisor * divisor <= number && number % divisor != 0) ++divisor;
    if (divisor * divisor > number) return number;
  }
}

// Empty if the lists are as long as before, and name only rows below `rows`.
std::string hash_fault(const NgramShape& shape, const NgramShape& derived, uint64_t rows) {
  for (const HashList& list : kHashLists) {
    const size_t wanted = (derived.*list.member).size();
    if ((shape.*list.member).size() != wanted) return fmt::format("{} must list {} numbers", list.buffer, wanted);
  }
  for (int head = 0; head < shape.heads(); ++head) {
    if (shape.head_rows[head] == 0 || shape.head_rows[head] > rows ||
        shape.first_rows[head] > rows - shape.head_rows[head]) {
      return fmt::format("head {} does not lie within a table of {} rows", head, rows);
    }
  }
  return {};
}

void take_stated_hash(const Field& config, NgramShape& shape) {
  const NgramShape derived = shape;
  for (const HashList& list : kHashLists) {
    if (config.has(list.config_key)) (shape.*list.member).clear();
    for (const Field& item : config[list.config_key].items()) (shape.*list.member).push_back(item.bits());
  }
  if (const std::string fault = hash_fault(shape, derived, INT32_MAX); !fault.empty()) {
    config.refuse("the hash of the n-grams is not valid: {}", fault);
  }
}

void size_table(const Field& config, Ngrams& ngrams) {
  const uint64_t rows =
      round_up<uint64_t>(ngrams.shape.table_rows(), config["make_ngram_vocab_size_divisible_by"].count(kMaxWidth, 128));
  ngrams.shards = config["split_ngram_parts"].count(kMaxShards, 512);
  if (rows > INT32_MAX || rows % ngrams.shards != 0) {
    config.refuse(
        "a table of {} n-grams in {} parts is not supported: the parts must be equal, and the whole below 2^31", rows,
        ngrams.shards);
  }
  ngrams.shard_rows = static_cast<int>(rows / ngrams.shards);
}

}  // namespace

std::map<int, Ngrams> describe_ngrams(const Field& config, const ModelDescription& model) {
  const std::vector<int> numbers = config["ple_layer_ids"].integers();
  const int order = config["ngram_size"].count(kMaxOrder, 3);
  const int heads = (order - 1) * config["heads_per_ngram"].count(kMaxNgramHeads, 8);
  const int width = config["ple_embed_dim"].count(kMaxWidth, model.hidden);
  const auto seed = static_cast<uint64_t>(config["seed"].integer_or(1234));
  uint64_t prime = config["ngram_vocab_size_base"].count(INT32_MAX, 20'000'000) - 1;
  if (numbers.empty()) {
    config.ignore({"ple_conv_kernel_size", "make_ngram_vocab_size_divisible_by", "split_ngram_parts"});
    return {};
  }
  check_conv_taps(config, config["ple_conv_kernel_size"].integer_or(kConvTaps));
  if (heads == 0 || width % heads != 0) config.refuse("{} heads of n-grams cannot share {} values", heads, width);
  const std::vector<int> ends = config["eos_token_id"].integers();
  if (ends.empty() || ends[0] < 0) config.refuse("the n-grams need \"eos_token_id\", at which they end");

  std::map<int, Ngrams> by_layer;
  for (const int number : std::set(numbers.begin(), numbers.end())) {
    if (number < 1 || number > model.layers) {
      config.refuse("\"ple_layer_ids\" must lie from 1 to {}, which {} does not", model.layers, number);
    }
    constexpr uint64_t kSeedStride = 10007;
    Ngrams ngrams{
        .shape = {.width = model.hidden,
                  .boundary = ends[0],
                  .multipliers = draw_multipliers(seed + kSeedStride * by_layer.size(), order, model.vocabulary)},
        .head_size = width / heads};
    for (int head = 0; head < heads; ++head) {
      ngrams.shape.first_rows.push_back(ngrams.shape.table_rows());
      ngrams.shape.head_rows.push_back(prime = next_prime(prime));
    }
    take_stated_hash(config, ngrams.shape);
    size_table(config, ngrams);
    by_layer.emplace(number - 1, std::move(ngrams));
  }
  return by_layer;
}

void fit_ngrams_to_folder(const FolderIntegers& integers, ModelDescription& model) {
  for (Sublayer& sublayer : model.sublayers) {
    GatedStreams streams = *sublayer.residual.as<GatedStreams>();
    if (!streams.ngrams) continue;
    Ngrams& ngrams = *streams.ngrams;
    const NgramShape derived = ngrams.shape;
    for (const HashList& list : kHashLists) {
      const auto stored = integers(fmt::format("model.layers.{}.ple.ple_embedding.{}", sublayer.layer, list.buffer));
      if (!stored.empty()) (ngrams.shape.*list.member).assign(stored.begin(), stored.end());
    }
    const std::string fault =
        hash_fault(ngrams.shape, derived, static_cast<uint64_t>(ngrams.shards) * ngrams.shard_rows);
    if (!fault.empty()) fail("the hash of layer {}'s n-grams is not valid: {}", sublayer.layer, fault);
    sublayer.residual = streams;
  }
}

void cut_ngram_layers(const Field& whole, int layers, Json& cut) {
  std::vector<int> numbers = whole["ple_layer_ids"].integers();
  std::erase_if(numbers, [layers](int number) { return number > layers; });
  cut["ple_layer_ids"] = numbers;
}

void read_gguf_ngrams(GgufKeyReader& header) {
  Json& config = header.config;
  const std::span layers = header.metadata.integers(header.use("ple.layers"));
  if (layers.empty()) return;
  if (layers.size() > 1) fail("GGUF holds one table of n-grams, but ple.layers lists {} layers", layers.size());
  config["ple_layer_ids"] = Json::array({std::clamp<int64_t>(layers[0], -1, kMaxLayers) + 1});
  header.pass_integer("ple.ngram_size", "ngram_size", true);
  header.pass_integer("ple.heads_per_ngram", "heads_per_ngram", true);
  header.pass_integer("ple.conv_kernel", "ple_conv_kernel_size", true);
  header.pass_integer("ple.eos_token_id", "eos_token_id", true);
  header.use("ple.image_token_id");  // An image's rows bring that token themselves.
  for (const HashList& list : kHashLists) {
    const std::span values = header.metadata.integers(header.use(list.gguf_key));
    config[list.config_key] = std::vector(values.begin(), values.end());
  }
  const int64_t head_size = header.metadata.get_integer(header.use("embedding_length_per_layer_input"));
  config["ple_embed_dim"] = std::clamp<int64_t>(head_size, 0, kMaxWidth) * config[kHashLists[1].config_key].size();
  config["split_ngram_parts"] = 1;
}

void write_gguf_ngrams(const ModelDescription& model, GgufKeyWriter& header) {
  for (const Sublayer& sublayer : model.sublayers) {
    const std::optional<Ngrams>& ngrams = sublayer.residual.as<GatedStreams>()->ngrams;
    if (!ngrams) continue;
    if (header.metadata.contains(header.name("ple.layers"))) GgufKeyWriter::refuse("ple_layer_ids");
    const NgramShape& shape = ngrams->shape;
    header.integers("ple.layers", {sublayer.layer});
    header.integer("ple.ngram_size", shape.order());
    header.integer("ple.heads_per_ngram", shape.heads() / (shape.order() - 1));
    header.integer("ple.conv_kernel", kConvTaps);
    header.integer("ple.eos_token_id", shape.boundary);
    header.integer("embedding_length_per_layer_input", ngrams->head_size);
    for (const HashList& list : kHashLists) {
      header.integers(list.gguf_key, {(shape.*list.member).begin(), (shape.*list.member).end()}, GgufType::kU64);
    }
  }
}

}  // namespace lockstep
