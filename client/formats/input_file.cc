#include "client/formats/input_file.h"

#include <fcntl.h>
#include <isa-l/igzip_lib.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

constexpr size_t kBufferBytes = size_t{128} << 10;
constexpr std::array kGzipMagic = {std::byte{0x1f}, std::byte{0x8b}, std::byte{8}};

absl::StatusOr<size_t> ReadFully(int fd, std::span<std::byte> into) {
  size_t done = 0;
  while (done < into.size()) {
    const ssize_t count = read(fd, into.data() + done, into.size() - done);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return absl::ErrnoToStatus(errno, "cannot read it");
    done += std::max<ssize_t>(count, 0);
  }
  return done;
}

absl::Status Truncated() {
  return absl::DataLossError("it is truncated: its gzip stream ends early; copy it again");
}

absl::Status Damaged(int code) {
  return absl::DataLossError(
      absl::StrCat("its gzip stream is damaged",
                   code == ISAL_INCORRECT_CHECKSUM ? " (wrong checksum)" : "", "; copy it again"));
}

// Runs one step of the inflater on `unread`, and drops from it what was consumed.
template <typename Step>
int Feed(inflate_state& state, std::span<std::byte>& unread, const Step& step) {
  state.next_in = reinterpret_cast<uint8_t*>(unread.data());
  state.avail_in = unread.size();
  const int code = step();
  // On a damaged stream ISA-L can leave the count negative.
  if (state.avail_in > unread.size()) return ISAL_INVALID_BLOCK;
  unread = unread.last(state.avail_in);
  return code;
}

}  // namespace

absl::StatusOr<InputFile> InputFile::Open(const std::string& path,
                                          std::optional<uint64_t> plain_size) {
  InputFile file;
  file.fd_ = Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat about = {};
  if (!file.fd_.valid() || fstat(file.fd_.get(), &about) != 0) {
    return absl::ErrnoToStatus(errno, "cannot open it");
  }
  if (S_ISDIR(about.st_mode)) {
    return Invalid("it is a folder; if it holds DICOM, give it as the only input");
  }
  if (S_ISREG(about.st_mode)) file.size_ = about.st_size;
  file.buffer_.resize(kBufferBytes);
  ABSL_RETURN_IF_ERROR(file.Refill().status());
  const bool plain =
      plain_size && plain_size == file.size_ && !absl::EndsWithIgnoreCase(path, ".gz");
  if (!plain && file.unread_.size() >= kGzipMagic.size() &&
      std::ranges::equal(file.unread_.first(kGzipMagic.size()), kGzipMagic)) {
    file.inflater_ = std::make_shared<inflate_state>();
  }
  return file;
}

absl::StatusOr<size_t> InputFile::Read(std::span<std::byte> into) {
  size_t done = 0;
  if (!compressed()) {
    ABSL_ASSIGN_OR_RETURN(done, ReadPlain(into));
  }
  while (compressed() && done < into.size()) {
    if (!in_member_) {
      ABSL_ASSIGN_OR_RETURN(in_member_, StartMember());
      if (!in_member_) break;
    }
    ABSL_ASSIGN_OR_RETURN(const size_t count, Inflate(into.subspan(done)));
    done += count;
  }
  position_ += done;
  return done;
}

absl::StatusOr<uint64_t> InputFile::Skip(uint64_t count) {
  std::array<std::byte, 4096> scratch;
  const uint64_t start = position_;
  for (size_t got = 1; got > 0 && count > 0; count -= got) {
    ABSL_ASSIGN_OR_RETURN(got, Read({scratch.data(), std::min<uint64_t>(count, scratch.size())}));
  }
  return position_ - start;
}

absl::Status InputFile::Verify() {
  constexpr size_t kMaxSurplus = size_t{256} << 20;
  std::array<std::byte, 4096> scratch;
  for (size_t surplus = 0; in_member_;) {
    ABSL_ASSIGN_OR_RETURN(const size_t count, Inflate(scratch));
    surplus += count;
    if (surplus > kMaxSurplus) return Invalid("it holds far more data than its header describes");
  }
  return absl::OkStatus();
}

absl::StatusOr<size_t> InputFile::ReadPlain(std::span<std::byte> into) {
  if (into.size() < buffer_.size()) {
    ABSL_RETURN_IF_ERROR(Refill().status());
  }
  const size_t buffered = std::min(into.size(), unread_.size());
  std::ranges::copy(unread_.first(buffered), into.begin());
  unread_ = unread_.subspan(buffered);
  ABSL_ASSIGN_OR_RETURN(const size_t direct, ReadFully(fd_.get(), into.subspan(buffered)));
  return buffered + direct;
}

absl::StatusOr<bool> InputFile::Refill() {
  if (unread_.empty()) {
    ABSL_ASSIGN_OR_RETURN(const size_t count, ReadFully(fd_.get(), buffer_));
    unread_ = std::span(buffer_).first(count);
  }
  return !unread_.empty();
}

absl::StatusOr<bool> InputFile::StartMember() {
  // Like gzip itself, this takes anything else after a member for padding.
  ABSL_ASSIGN_OR_RETURN(bool more, Refill());
  if (!more || unread_[0] != kGzipMagic[0]) return false;
  inflate_state& state = *inflater_;
  isal_inflate_init(&state);
  isal_gzip_header header;
  isal_gzip_header_init(&header);
  while (more) {
    const int code = Feed(state, unread_, [&] { return isal_read_gzip_header(&state, &header); });
    if (code == ISAL_DECOMP_OK) {
      state.crc_flag = ISAL_GZIP_NO_HDR_VER;
      return true;
    }
    if (code != ISAL_END_INPUT) return Damaged(code);
    ABSL_ASSIGN_OR_RETURN(more, Refill());
  }
  return Truncated();
}

absl::StatusOr<size_t> InputFile::Inflate(std::span<std::byte> into) {
  inflate_state& state = *inflater_;
  ABSL_ASSIGN_OR_RETURN(const bool more, Refill());
  const size_t room = std::min(into.size(), size_t{1} << 30);
  state.next_out = reinterpret_cast<uint8_t*>(into.data());
  state.avail_out = room;
  const int code = Feed(state, unread_, [&] { return isal_inflate(&state); });
  if (code != ISAL_DECOMP_OK) return Damaged(code);
  in_member_ = state.block_state != ISAL_BLOCK_FINISH;
  if (in_member_ && !more && state.avail_out == room) return Truncated();
  return room - state.avail_out;
}

}  // namespace stillvox::client
