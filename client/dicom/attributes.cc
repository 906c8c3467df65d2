#include "client/dicom/attributes.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "dcmtk/dcmdata/dcdeftag.h"
#include "dcmtk/dcmdata/dcsequen.h"

namespace stillvox::client::dicom {
namespace {

uint32_t Key(uint32_t group, uint32_t element) { return group << 16 | element; }

}  // namespace

Attributes::Attributes(DcmItem& item, const Attributes* parent) : parent_(parent) { Add(item); }

Attributes Attributes::OfGroups(DcmItem& groups, const Attributes& parent) {
  Attributes all(&parent);
  const Attributes sequences(groups);
  // Standard groups come before the private ones that repeat their attributes.
  for (const bool standard : {true, false}) {
    for (const auto& [key, sequence] : sequences.elements_) {
      if (sequence->getTag().isPrivate() == standard) continue;
      if (const auto items = ItemsOf(sequence); !items.empty()) all.Add(*items[0]);
    }
  }
  for (DcmItem* item : all.Items(DCM_DiffusionGradientDirectionSequence)) all.Add(*item);
  return all;
}

void Attributes::Add(DcmItem& item) {
  for (DcmObject* at = item.nextInContainer(nullptr); at != nullptr;
       at = item.nextInContainer(at)) {
    elements_.emplace_back(Key(at->getGTag(), at->getETag()), static_cast<DcmElement*>(at));
  }
}

DcmElement* Attributes::Find(const DcmTagKey& tag) const {
  const uint32_t wanted = Key(tag.getGroup(), tag.getElement());
  for (const auto& [key, element] : elements_) {
    if (key == wanted) return element;
  }
  return parent_ == nullptr ? nullptr : parent_->Find(tag);
}

DcmElement* Attributes::Find(const PrivateTag& tag) const {
  constexpr uint32_t kBlock = 0xFF00;
  const uint32_t usual = Key(tag.group, tag.element);
  for (const auto& [key, element] : elements_) {
    if ((key & ~kBlock) != (usual & ~kBlock)) continue;
    // Anonymisers drop creators and keep their attributes.
    const char* creator = element->getTag().getPrivateCreator();
    if (creator == nullptr ? key == usual : absl::EqualsIgnoreCase(creator, tag.creator)) {
      return element;
    }
  }
  return parent_ == nullptr ? nullptr : parent_->Find(tag);
}

std::string Attributes::TextOf(DcmElement* element) {
  OFString text;
  if (element == nullptr || element->getOFStringArray(text).bad()) return "";
  return text.c_str();
}

std::vector<double> Attributes::NumbersOf(DcmElement* element) {
  // No attribute that is read here has more, and DCMTK's time to list them is quadratic.
  constexpr uint32_t kMaxBytes = 1024;
  if (element == nullptr || element->getLengthField() > kMaxBytes) return {};
  // Bytes of an unknown type would read as hexadecimal digits.
  constexpr DcmEVR kNumeric[] = {EVR_DS, EVR_IS, EVR_US, EVR_SS, EVR_UL, EVR_SL, EVR_FL, EVR_FD};
  if (std::ranges::count(kNumeric, element->ident()) == 0) return {};
  std::vector<double> numbers;
  for (const std::string_view text : absl::StrSplit(TextOf(element), '\\')) {
    double& number = numbers.emplace_back();
    if (!absl::SimpleAtod(text, &number) || !std::isfinite(number)) return {};
  }
  return numbers;
}

std::string_view Attributes::BytesOf(DcmElement* element) {
  Uint8* bytes = nullptr;
  if (element == nullptr || element->getUint8Array(bytes).bad() || bytes == nullptr) return {};
  return {reinterpret_cast<const char*>(bytes), element->getLength()};
}

std::vector<DcmItem*> Attributes::ItemsOf(DcmElement* element) {
  std::vector<DcmItem*> items;
  if (element == nullptr || element->ident() != EVR_SQ) return items;
  for (DcmObject* at = element->nextInContainer(nullptr); at != nullptr;
       at = element->nextInContainer(at)) {
    items.push_back(static_cast<DcmItem*>(at));
  }
  return items;
}

}  // namespace stillvox::client::dicom
