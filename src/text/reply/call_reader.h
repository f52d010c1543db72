#pragma once

#include <memory>
#include <string>

#include "text/reply/call_header.h"
#include "text/reply/call_markers.h"
#include "text/reply/parameter_types.h"
#include "text/reply/reply_input.h"

namespace lockstep {

// Reads the arguments of one tool call, which follow its header.
class CallReader {
 public:
  virtual ~CallReader() = default;

  // Consumes what belongs to the arguments, and adds the next pieces of a JSON object to `json`. True once that is
  // complete, which it always is when the input has ended.
  virtual bool read(ReplyInput& input, std::string& json) = 0;
  // A name that followed the arguments.
  virtual std::string late_name() const { return {}; }
};

// For any body but tags.
std::unique_ptr<CallReader> make_object_reader(const CallHeader& header);

// Adds quotes to an argument of `inner`, or takes them off, where only that gives it a type that its schema allows.
std::unique_ptr<CallReader> make_retyping_reader(std::unique_ptr<CallReader> inner, const ParameterTypes& types);

// For tags that a grammar has had the model write. `types` must outlive the reader.
std::unique_ptr<CallReader> make_exact_tags_reader(const ArgumentTags& tags, const ParameterTypes& types);

// For tags that may have slips. A search for a closing tag that finds none uses up one of `searches_left`, which keeps
// the cost of a whole reply linear.
std::unique_ptr<CallReader> make_lenient_tags_reader(const ArgumentTags& tags, const ParameterTypes& types,
                                                     int& searches_left);

}  // namespace lockstep
