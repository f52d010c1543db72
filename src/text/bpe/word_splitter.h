#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/regex.h"
#include "text/bpe/tokenizer_spec.h"

namespace lockstep {

// The stages before BPE: normalising text, then cutting it into words.
class WordSplitter {
 public:
  using WordSink = std::function<void(std::string_view)>;

  explicit WordSplitter(const TokenizerSpec& spec);

  std::string normalize(std::string_view text) const;
  // `first` says that `text` begins the whole input.
  void split(std::string_view text, bool first, const WordSink& sink) const { run_step(0, text, first, sink); }

 private:
  template <class Step>
  struct Compiled {
    Step step;
    std::optional<Regex> regex;
  };

  void run_step(size_t index, std::string_view text, bool first, const WordSink& sink) const;

  std::vector<Compiled<NormalizerStep>> normalizer_;
  std::vector<Compiled<PreTokenizerStep>> pre_tokenizer_;
};

}  // namespace lockstep
