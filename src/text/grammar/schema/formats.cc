#include "text/grammar/schema/formats.h"

#include <map>
#include <mutex>
#include <string>

#include "text/grammar/regular/pattern.h"

namespace lockstep::grammar {
namespace {

using std::string;

// RFC 3339, without the year 0 and leap seconds, which common parsers refuse.
string date() {
  const string fourth = "(0[48]|[2468][048]|[13579][26])";
  const string day = R"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
  return R"(((?!0000)\d{4}-()" + day + R"()|(\d\d)" + fourth + "|" + fourth + "00)-02-29)";
}

string time() {
  const string hour_minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  return hour_minute + R"(:[0-5]\d(\.\d+)?([Zz]|[+-])" + hour_minute + ")";
}

string duration() {
  const string clock = R"(T(?=\d)(\d+H)?(\d+M)?(\d+S)?)";
  return R"(P(\d+W|(?=.)(\d+Y)?(\d+M)?(\d+D)?()" + clock + ")?)";
}

string ipv4() {
  const string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  return "(" + byte + R"(\.){3})" + byte;
}

// Eight groups, of which the last two may be an IPv4 address, and "::" stands for one or more.
string ipv6() {
  const string group = "[0-9A-Fa-f]{1,4}";
  const auto groups = [&](int count) { return fmt::format("({}:){{{}}}", group, count); };
  const string last_two = "(" + group + ":" + group + "|" + ipv4() + ")";
  string forms = groups(6) + last_two;
  for (int after = 0; after <= 7; ++after) {
    const string head = after == 7 ? "" : fmt::format("(({0}:){{0,{1}}}{0})?", group, 6 - after);
    forms += "|" + head + "::" + (after == 0 ? "" : after == 1 ? group : groups(after - 2) + last_two);
  }
  return "(" + forms + ")";
}

// `more` is added to the letters.
string host_name(const string& more) {
  const string edge = "[A-Za-z0-9" + more + "]";
  const string label = edge + "([A-Za-z0-9" + more + "-]{0,61}" + edge + ")?";
  return label + R"((\.)" + label + ")*";
}

string email(const string& more) {
  const string word = "[A-Za-z0-9" + more + "!#$%&'*+/=?^_`{|}~-]+";
  return "(" + word + R"((\.)" + word + R"()*|"([ !#-\[\]-~]|\\[ -~])*")@()" + host_name(more) + R"(|\[()" + ipv4() +
         "|IPv6:" + ipv6() + R"()\]))";
}

// RFC 3986.
string uri(const string& more, bool may_be_relative) {
  const auto unit = [&](const char* marks) {
    return "([A-Za-z0-9" + more + marks + "._~!$&'()*+,;=-]|%[0-9A-Fa-f]{2})";
  };
  const string path = "(/" + unit(":@") + "*)*";
  const string authority = "//(" + unit(":") + R"(*@)?(\[)" + ipv6() + R"(\]|)" + unit("") + R"(*)(:\d*)?)";
  const string rooted = authority + path + "|/(" + unit(":@") + "+" + path + ")?|";
  string forms = "[A-Za-z][A-Za-z0-9+.-]*:(" + rooted + "|" + unit(":@") + "+" + path + ")";
  if (may_be_relative) forms += "|" + rooted + "|" + unit("@") + "+" + path;
  return "(" + forms + R"()(\?)" + unit(":@/?") + "*)?(#" + unit(":@/?") + "*)?";
}

// RFC 6570.
string uri_template() {
  const string letter = R"((\w|%[0-9A-Fa-f]{2}))";
  const string variable = letter + R"((\.?)" + letter + R"()*(:[1-9]\d{0,3}|\*)?)";
  return R"(([^\x00-\x20"%<>\\^`{|}\x7f]|%[0-9A-Fa-f]{2}|\{[+#./;?&]?)" + variable + "(," + variable + R"()*\})*)";
}

std::map<std::string_view, string> format_patterns() {
  const string wide = R"(\u00a1-\ud7ff\uf900-\ufdcf\u{10000}-\u{dfffd})";
  const string pointer = "(/([^/~]|~[01])*)*";
  return {{"date", date()},
          {"time", time()},
          {"date-time", date() + "[Tt]" + time()},
          {"duration", duration()},
          {"ipv4", ipv4()},
          {"ipv6", ipv6()},
          {"hostname", host_name("")},
          {"idn-hostname", host_name(wide)},
          {"email", email("")},
          {"idn-email", email(wide)},
          {"uri", uri("", false)},
          {"uri-reference", uri("", true)},
          {"iri", uri(wide, false)},
          {"iri-reference", uri(wide, true)},
          {"uri-template", uri_template()},
          {"uuid", "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}"},
          {"json-pointer", pointer},
          {"relative-json-pointer", R"((0|[1-9]\d*)(#|)" + pointer + ")"}};
}

}  // namespace

SharedDfa format_dfa(std::string_view name) {
  static const auto patterns = format_patterns();
  static std::mutex mutex;
  static std::map<std::string_view, SharedDfa> compiled;
  const auto found = patterns.find(name);
  if (found == patterns.end()) return nullptr;
  const std::lock_guard lock(mutex);
  SharedDfa& dfa = compiled[found->first];
  if (!dfa) {
    Budget budget;
    dfa =
        std::make_shared<const Dfa>(Dfa::of_pattern(parse_pattern(found->second, budget), Dfa::Match::kWhole, budget));
  }
  return dfa;
}

}  // namespace lockstep::grammar
