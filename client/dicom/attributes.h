#ifndef STILLVOX_CLIENT_DICOM_ATTRIBUTES_H_
#define STILLVOX_CLIENT_DICOM_ATTRIBUTES_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "client/dicom/private_tags.h"
#include "dcmtk/dcmdata/dcitem.h"

namespace stillvox::client::dicom {

// The attributes that apply to a data set or to one of its frames. An absent attribute reads as an
// empty one. The items and the parent must outlive this.
class Attributes {
 public:
  // What `item` lacks is looked for in `parent`.
  explicit Attributes(DcmItem& item, const Attributes* parent = nullptr);
  // The contents of every functional group in `groups`, so that a frame reads as a classic image.
  static Attributes OfGroups(DcmItem& groups, const Attributes& parent);

  // All values, with backslashes between them.
  std::string Text(const auto& tag) const { return TextOf(Find(tag)); }
  // Empty unless all are finite numbers.
  std::vector<double> Numbers(const auto& tag) const { return NumbersOf(Find(tag)); }
  std::optional<double> Number(const auto& tag) const {
    const std::vector<double> numbers = Numbers(tag);
    return numbers.empty() ? std::nullopt : std::optional(numbers[0]);
  }
  std::string_view Bytes(const auto& tag) const { return BytesOf(Find(tag)); }
  std::vector<DcmItem*> Items(const auto& tag) const { return ItemsOf(Find(tag)); }
  bool Has(const auto& tag) const { return Find(tag) != nullptr; }

 private:
  explicit Attributes(const Attributes* parent) : parent_(parent) {}
  void Add(DcmItem& item);
  DcmElement* Find(const DcmTagKey& tag) const;
  DcmElement* Find(const PrivateTag& tag) const;

  static std::string TextOf(DcmElement* element);
  static std::vector<double> NumbersOf(DcmElement* element);
  static std::string_view BytesOf(DcmElement* element);
  static std::vector<DcmItem*> ItemsOf(DcmElement* element);

  const Attributes* parent_;
  std::vector<std::pair<uint32_t, DcmElement*>> elements_;  // The first of a tag counts.
};

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_ATTRIBUTES_H_
