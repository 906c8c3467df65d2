#include "client/formats/signature.h"

#include <isa-l/crc.h>

#include <filesystem>

#include "absl/strings/escaping.h"
#include "client/formats/bytes.h"
#include "client/formats/input_file.h"
#include "client/library/errors.h"
#include "proto/checksum.h"

namespace stillvox::client {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTag = kBlankSignature.substr(0, kBlankSignature.find('-'));
constexpr std::string_view kPngMagic = "\x89PNG";
constexpr std::string_view kPngChunk{"tEXtSoftware\0", 13};
constexpr size_t kPngHeaderBytes = 33;
constexpr size_t kBlockBytes = size_t{256} << 10;

void Put(std::string_view signature, size_t at, std::string& header) {
  header.replace(at, signature.size(), signature);
  if (!header.starts_with(kPngMagic) || at < kPngChunk.size()) return;
  // The chunk ends with a CRC of itself.
  const auto* chunk = reinterpret_cast<const uint8_t*>(&header[at - kPngChunk.size()]);
  std::string crc(4, '\0');
  Store(crc32_gzip_refl(0, chunk, kPngChunk.size() + signature.size()), crc.data(), true);
  header.replace(at + signature.size(), crc.size(), crc);
}

std::string SignatureOf(const Checksum& hash) {
  std::string bytes(sizeof(uint64_t), '\0');
  Store(hash.value(), bytes.data());
  return absl::StrCat(kTag, absl::WebSafeBase64Escape(bytes)).substr(0, kBlankSignature.size());
}

absl::StatusOr<std::string> ReadBlock(InputFile& file) {
  std::string block(kBlockBytes, '\0');
  ABSL_ASSIGN_OR_RETURN(const size_t size, file.Read(std::as_writable_bytes(std::span(block))));
  block.resize(size);
  return block;
}

absl::Status AddRest(InputFile& file, Checksum& hash) {
  while (true) {
    ABSL_ASSIGN_OR_RETURN(const std::string block, ReadBlock(file));
    if (block.empty()) return absl::OkStatus();
    hash.Add(std::as_bytes(std::span(block)));
  }
}

absl::StatusOr<bool> IsSigned(const std::string& header, const std::string& voxels) {
  ABSL_ASSIGN_OR_RETURN(InputFile file, InputFile::Open(header));
  ABSL_ASSIGN_OR_RETURN(std::string start, ReadBlock(file));
  const size_t at = start.find(kTag);
  if (at == std::string::npos) return false;
  if (HoldsNothing(voxels)) return true;
  const std::string signature = start.substr(at, kBlankSignature.size());
  Put(kBlankSignature, at, start);
  Checksum hash;
  hash.Add(std::as_bytes(std::span(start)));
  ABSL_RETURN_IF_ERROR(AddRest(file, hash));
  if (voxels != header) {
    std::error_code ignored;
    ABSL_ASSIGN_OR_RETURN(file, InputFile::Open(voxels, fs::file_size(voxels, ignored)));
    ABSL_RETURN_IF_ERROR(AddRest(file, hash));
  }
  return signature == SignatureOf(hash);
}

}  // namespace

std::string Sign(std::string header, const Contents& voxels) {
  const size_t at = header.find(kBlankSignature);
  Put(kBlankSignature, at, header);
  Checksum hash;
  hash.Add(std::as_bytes(std::span(header)));
  std::vector<std::byte> scratch;
  for (size_t i = 0; i < voxels.blocks; ++i) hash.Add(voxels.block(i, scratch));
  Put(SignatureOf(hash), at, header);
  return header;
}

std::string SignPng(std::string png) {
  std::string chunk = absl::StrCat("size", kPngChunk, kBlankSignature, "CRC ");
  Store<uint32_t>(chunk.size() - 12, chunk.data(), true);
  png.insert(kPngHeaderBytes, chunk);
  return Sign(std::move(png));
}

bool HoldsNothing(const std::string& path) {
  std::error_code error;
  return fs::symlink_status(path, error).type() == fs::file_type::not_found ||
         fs::file_size(path, error) == 0;
}

bool IsReplaceable(const std::string& header, const std::string& voxels) {
  return (HoldsNothing(header) && HoldsNothing(voxels)) || IsSigned(header, voxels).value_or(false);
}

}  // namespace stillvox::client
