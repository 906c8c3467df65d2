#include "client/mrd/parameters.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <pugixml.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/common/parse_numbers.h"

namespace stillvox::client::mrd {
namespace {

// One for each channel. Every volume holds a copy.
constexpr size_t kMaxSigmas = 128;

bool IsModelName(std::string_view name) {
  return name.size() <= 64 && std::ranges::all_of(name, [](char letter) {
           return absl::ascii_isalnum(letter) || letter == '-' || letter == '_' || letter == '.';
         });
}

template <typename Value>
bool Choose(std::string_view word,
            std::initializer_list<std::pair<std::string_view, Value>> choices, Value& value) {
  const auto* choice = std::ranges::find(choices, word, &std::pair<std::string_view, Value>::first);
  if (choice != choices.end()) value = choice->second;
  return choice != choices.end();
}

void Apply(std::string_view name, std::string_view value, Parameters& parameters,
           std::vector<std::string>& warnings) {
  if (SetParameter(name, value, parameters).value_or(true) || warnings.size() >= 16) return;
  warnings.push_back(absl::StrCat("the parameter ", absl::CHexEscape(name.substr(0, 40)),
                                  " cannot be '", absl::CHexEscape(value.substr(0, 40)),
                                  "', so it is ignored"));
}

// Without any namespace prefix.
std::string_view LocalName(pugi::xml_node node) {
  const std::string_view name = node.name();
  return name.substr(name.find(':') + 1);
}

pugi::xml_node Descend(pugi::xml_node node, std::initializer_list<std::string_view> path) {
  for (const std::string_view name : path) {
    node = node.find_child([&](pugi::xml_node child) { return LocalName(child) == name; });
  }
  return node;
}

// How many values a counter takes, or zero if the header does not say.
uint64_t CountOf(pugi::xml_node limit) {
  const uint64_t low = Descend(limit, {"minimum"}).text().as_uint();
  const pugi::xml_text high = Descend(limit, {"maximum"}).text();
  return !high.empty() && high.as_uint() >= low ? high.as_uint() - low + 1 : 0;
}

// Files that were edited on a scanner often have Latin-1 text, or a comma after the last entry.
// No parameter's name or value has a letter beyond ASCII. Every byte keeps its place.
std::string Repair(std::string_view json) {
  std::string text(json);
  bool quoted = false;
  char* comma = nullptr;
  for (size_t i = 0; i < text.size(); ++i) {
    char& letter = text[i];
    if (quoted) {
      if (!absl::ascii_isascii(letter)) letter = '?';
      if (letter == '\\') ++i;
      quoted = letter != '"';
    } else if (!absl::ascii_isspace(letter)) {
      if (comma != nullptr && (letter == '}' || letter == ']')) *comma = ' ';
      comma = letter == ',' ? &letter : nullptr;
      quoted = letter == '"';
    }
  }
  return text;
}

// A byte order mark, of UTF-8 or UTF-16, may precede the brace.
bool LooksLikeJson(std::string_view text) {
  text = absl::StripLeadingAsciiWhitespace(text);
  return !text.starts_with('<') &&
         (absl::StrContains(text.substr(0, 4), '{') || absl::StrContains(text, "\"parameters\""));
}

// As in {"strength": 0} or {"Parameters": {...}}.
bool HasStrayParameters(const nlohmann::json& document) {
  Parameters ignored;
  for (auto entry = document.begin(); document.is_object() && entry != document.end(); ++entry) {
    const bool misspelt = absl::StartsWithIgnoreCase(entry.key(), "param") && entry->is_object();
    if (misspelt || SetParameter(entry.key(), "", ignored).has_value()) return true;
  }
  return false;
}

}  // namespace

std::optional<bool> SetParameter(std::string_view name, std::string_view value,
                                 Parameters& parameters) {
  std::string letters = absl::AsciiStrToLower(name);
  std::erase_if(letters, [](char letter) { return !absl::ascii_isalnum(letter); });
  const std::string_view key = absl::StripPrefix(letters, "stillvox");
  value = absl::StripAsciiWhitespace(value);
  const std::string word = absl::AsciiStrToLower(value);
  double number = NAN;
  if (!absl::SimpleAtod(value, &number) || std::isinf(number)) number = NAN;
  Job& job = parameters.job;

  if (key == "strength") {
    if (!(number >= 0 && number <= 1)) return false;
    job.strength = number;
  } else if (key == "sigma") {
    const std::vector<double> sigmas = ParseNumbers(value);
    const bool is_list =
        sigmas.size() > 1 && sigmas.size() <= kMaxSigmas && std::ranges::min(sigmas) > 0;
    if (!(number >= 0) && word != "auto" && !is_list) return false;
    job.sigma = number > 0 ? std::optional(number) : std::nullopt;
    job.volume_sigmas = is_list ? sigmas : std::vector<double>();
  } else if (key == "sigmascale") {
    if (!(number >= 0.01 && number <= 100)) return false;
    job.sigma_scale = number;
  } else if (key == "coils") {
    if (!(number >= 0 && number <= 128) || number != std::floor(number)) return false;
    job.coils = static_cast<uint32_t>(number);
  } else if (key == "raw") {
    return absl::SimpleAtob(value, &job.raw);
  } else if (key == "frames") {
    using enum FrameMode;
    return Choose(word, {{"separate", kSeparate}, {"joint", kJoint}}, job.frame_mode);
  } else if (key == "gfactor") {
    using enum GFactorUse;
    return Choose(word, {{"auto", kAuto}, {"wait", kWait}, {"none", kNone}}, parameters.g_factor);
  } else if (key == "model") {
    if (!IsModelName(value)) return false;
    job.model = value;
  } else if (key == "bitsstored") {
    if (!(number >= 1 && number <= 16)) return false;
    parameters.bits_stored = static_cast<int>(number);
  } else if (key == "noise") {
    using enum NoiseModel;
    return Choose(word, {{"auto", kAuto}, {"gaussian", kGaussian}, {"rician", kRician}},
                  job.noise_model);
  } else if (key == "priority") {
    using enum Priority;
    return Choose(word, {{"low", kLow}, {"normal", kNormal}, {"urgent", kUrgent}}, job.priority);
  } else if (key == "mask") {
    return Choose(word, {{"auto", true}, {"none", false}}, job.automatic_mask);
  } else if (key == "sendoriginal" || key == "sendoriginals") {
    return absl::SimpleAtob(value, &parameters.send_originals);
  } else if (key == "sendnoisemap") {
    return absl::SimpleAtob(value, &parameters.send_noise_map);
  } else if (key == "sendwarnings") {
    return absl::SimpleAtob(value, &parameters.send_warnings);
  } else {
    return std::nullopt;
  }
  return true;
}

std::vector<std::string> ReadHeader(std::string_view xml, Parameters& parameters) {
  pugi::xml_document document;
  std::vector<std::string> warnings;
  // What precedes a fault is still there to read.
  const pugi::xml_parse_result parsed = document.load_buffer(xml.data(), xml.size());
  if (!parsed && absl::StrContains(xml, "userParameter")) {
    warnings.push_back(absl::StrCat("the header is not XML at byte ", parsed.offset,
                                    ", so any parameters after that are ignored"));
  }
  const pugi::xml_node root = document.document_element();

  const pugi::xml_node encoding = Descend(root, {"encoding"});
  const pugi::xml_node slice = Descend(encoding, {"encodingLimits", "slice"});
  // A 3D scan's limits count k-space lines, which oversampling and partial Fourier make differ from
  // the images, so the reconstructed matrix comes first.
  uint64_t partitions = Descend(encoding, {"reconSpace", "matrixSize", "z"}).text().as_uint();
  if (partitions <= 1)
    partitions = CountOf(Descend(encoding, {"encodingLimits", "kspace_encoding_step_2"}));
  parameters.slices_per_volume =
      partitions > 1 ? partitions * std::max<uint64_t>(CountOf(slice), 1) : CountOf(slice);
  if (!parsed) parameters.slices_per_volume = 0;
  parameters.first_slice = Descend(slice, {"minimum"}).text().as_uint();

  for (const pugi::xml_node entry : Descend(root, {"userParameters"}).children()) {
    Apply(Descend(entry, {"name"}).child_value(), Descend(entry, {"value"}).child_value(),
          parameters, warnings);
  }
  return warnings;
}

std::vector<std::string> ReadConfig(std::string_view text, Parameters& parameters) {
  pugi::xml_document document;
  document.load_buffer(text.data(), text.size());
  // Gadgetron sends this element of its external node. A whole chain's has a stream in it.
  const pugi::xml_node root = document.child("configuration");
  if (root.empty() || !root.child("stream").empty()) return ReadJson(text, parameters);
  parameters.send_warnings = false;
  std::vector<std::string> warnings;
  for (const pugi::xml_node property : root.children("property")) {
    const auto field = [&](const char* name) {
      return property.attribute(name).as_string(property.child_value(name));
    };
    Apply(field("name"), field("value"), parameters, warnings);
  }
  return warnings;
}

std::vector<std::string> ReadJson(std::string_view json, Parameters& parameters) {
  const auto document = nlohmann::json::parse(Repair(json), nullptr, /*allow_exceptions=*/false,
                                              /*ignore_comments=*/true);
  const auto found = document.find("parameters");
  const bool absent = found == document.end() || found->is_null();
  if (absent && !(document.is_discarded() ? LooksLikeJson(json) : HasStrayParameters(document))) {
    return {};
  }
  parameters.unreadable = absent || !found->is_object();
  if (parameters.unreadable) {
    return {R"(the parameters are not JSON of the form {"parameters": {"NAME": VALUE}}, so images )"
            "go back NOT denoised"};
  }
  std::vector<std::string> warnings;
  for (const auto& [name, value] : found->items()) {
    // Printing a nested value would recurse as deep as the scanner likes.
    const std::string text = value.is_string()      ? value.get<std::string>()
                             : value.is_primitive() ? value.dump()
                                                    : "(a list)";
    Apply(name, text, parameters, warnings);
  }
  return warnings;
}

}  // namespace stillvox::client::mrd
