#include "engine/drafter.h"

namespace lockstep {

Drafters make_drafters(Speculation speculation, Executor& executor) {
  const bool has_head = executor.facts().has_draft_head;
  if (speculation == Speculation::kMtp && !has_head)
    fail("this model has no MTP head; use --speculation ngram or auto");
  const bool automatic = speculation == Speculation::kAuto;
  Drafters drafters;
  if (automatic || speculation == Speculation::kNgram) drafters.push_back(make_ngram_drafter());
  if (has_head && (automatic || speculation == Speculation::kMtp)) drafters.push_back(make_mtp_drafter(executor));
  return drafters;
}

}  // namespace lockstep
