#include "client/dicom/identity.h"

#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <random>

#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "client/dicom/attributes.h"
#include "dcmtk/dcmdata/dcdeftag.h"

namespace stillvox::client::dicom {

bool IsOwnResult(DcmItem& dataset) {
  const Attributes attributes(dataset);
  // Either mark is enough, since an archive may strip one.
  return attributes.Text(DCM_DerivationDescription).starts_with("Denoised by stillvox") ||
         std::ranges::any_of(attributes.Items(DCM_ContributingEquipmentSequence),
                             [](DcmItem* item) {
                               return Attributes(*item).Text(DCM_Manufacturer) == kEquipmentName;
                             });
}

std::string DeriveUid(std::string_view seed, std::string_view source_uid) {
  const std::string name = absl::StrCat(seed.size(), ":", seed, source_uid);
  std::array<uint8_t, SHA256_DIGEST_LENGTH> hash;
  SHA256(reinterpret_cast<const uint8_t*>(name.data()), name.size(), hash.data());
  // The root 2.25 is for UUIDs. These bits make it one of version 8.
  hash[6] = (hash[6] & 0x0F) | 0x80;
  hash[8] = (hash[8] & 0x3F) | 0x80;
  absl::uint128 uuid = 0;
  for (size_t i = 0; i < sizeof(uuid); ++i) uuid = uuid << 8 | hash[i];
  return absl::StrCat("2.25.", uuid);
}

std::string RandomSeed() {
  std::random_device random;
  return absl::StrCat(random(), ".", random(), ".", random(), ".", random());
}

}  // namespace stillvox::client::dicom
