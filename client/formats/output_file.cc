#include "client/formats/output_file.h"

#include <fcntl.h>
#include <isa-l/crc.h>
#include <isa-l/igzip_lib.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <deque>
#include <filesystem>
#include <future>
#include <memory>
#include <random>

#include "absl/strings/match.h"
#include "client/formats/bytes.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

absl::Status Write(int fd, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(fd, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return absl::ErrnoToStatus(errno, "cannot write it");
    bytes = bytes.subspan(std::max<ssize_t>(count, 0));
  }
  return absl::OkStatus();
}

absl::Status WritePlain(int fd, const Contents& contents) {
  std::vector<std::byte> scratch;
  for (size_t i = 0; i < contents.blocks; ++i) {
    ABSL_RETURN_IF_ERROR(Write(fd, contents.block(i, scratch)));
  }
  return absl::OkStatus();
}

// Compresses a block on its own, ending on a byte, so that blocks join into one deflate stream.
class Deflater {
 public:
  bool Run(const Contents& contents, size_t index) {
    plain = contents.block(index, scratch_);
    buffer_.resize(std::max(buffer_.size(), plain.size() + plain.size() / 64 + 1024));
    isal_deflate_stateless_init(&stream_);
    stream_.level = 1;
    stream_.level_buf = work_.data();
    stream_.level_buf_size = work_.size();
    stream_.flush = FULL_FLUSH;
    stream_.end_of_stream = index + 1 == contents.blocks;
    stream_.next_in = reinterpret_cast<uint8_t*>(const_cast<std::byte*>(plain.data()));
    stream_.avail_in = plain.size();
    stream_.next_out = reinterpret_cast<uint8_t*>(buffer_.data());
    stream_.avail_out = buffer_.size();
    const int code = isal_deflate_stateless(&stream_);
    packed = std::span(buffer_).first(buffer_.size() - stream_.avail_out);
    return code == COMP_OK;
  }

  std::span<const std::byte> plain;
  std::span<const std::byte> packed;

 private:
  isal_zstream stream_;
  alignas(64) std::array<uint8_t, ISAL_DEF_LVL1_DEFAULT> work_;
  std::vector<std::byte> scratch_;
  std::vector<std::byte> buffer_;
};

// Writes a single gzip member, since some readers stop after the first.
absl::Status WriteGzip(int fd, const Contents& contents) {
  constexpr std::array<uint8_t, 10> kHeader = {0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 4, 3};
  ABSL_RETURN_IF_ERROR(Write(fd, std::as_bytes(std::span(kHeader))));
  const size_t width = std::min<size_t>(
      contents.blocks, std::clamp(std::thread::hardware_concurrency(), 1U, 8U) + 2);
  std::vector<Deflater> deflaters(width);
  std::deque<std::future<bool>> running;
  uint32_t crc = 0;
  uint32_t size = 0;  // Modulo 2^32, as gzip has it.
  for (size_t i = 0; i < contents.blocks; ++i) {
    for (size_t next = i + running.size(); next < std::min(i + width, contents.blocks); ++next) {
      running.push_back(std::async(
          std::launch::async, [&, next] { return deflaters[next % width].Run(contents, next); }));
    }
    if (!running.front().get()) return absl::InternalError("cannot compress it");
    running.pop_front();
    const Deflater& done = deflaters[i % width];
    crc = crc32_gzip_refl(crc, reinterpret_cast<const uint8_t*>(done.plain.data()),
                          done.plain.size());
    size += done.plain.size();
    ABSL_RETURN_IF_ERROR(Write(fd, done.packed));
  }
  std::array<std::byte, 8> trailer;
  Store(crc, &trailer[0]);
  Store(size, &trailer[4]);
  return Write(fd, trailer);
}

absl::Status Fill(const Descriptor& fd, const std::string& path, const Contents& contents) {
  struct stat old = {};
  const bool replaces = stat(path.c_str(), &old) == 0;
  // A scan that was private stays so. Some file systems have no modes, which is no reason to fail.
  if (replaces) fchmod(fd.get(), old.st_mode & 0777);
  ABSL_RETURN_IF_ERROR(absl::EndsWithIgnoreCase(path, ".gz") ? WriteGzip(fd.get(), contents)
                                                             : WritePlain(fd.get(), contents));
  // Without the sync, a power cut could leave neither the old file nor the new one.
  if (replaces && fdatasync(fd.get()) != 0) return absl::ErrnoToStatus(errno, "cannot write it");
  return absl::OkStatus();
}

// The only way to name a nameless file without privileges. A chroot may lack it.
std::string LinkTo(const Descriptor& fd) { return absl::StrCat("/proc/self/fd/", fd.get()); }

std::string FolderOf(const std::string& path) {
  const std::string folder = std::filesystem::path(path).parent_path();
  return folder.empty() ? "." : folder;
}

}  // namespace

Contents Concatenate(std::string bytes, Contents rest) {
  const size_t blocks = rest.blocks + 1;
  return {blocks, [bytes = std::move(bytes), rest = std::move(rest)](
                      size_t index, std::vector<std::byte>& scratch) {
            return index == 0 ? std::as_bytes(std::span(bytes)) : rest.block(index - 1, scratch);
          }};
}

OutputFiles::~OutputFiles() {
  for (const Pending& file : pending_) unlink(file.temporary.c_str());
}

absl::Status OutputFiles::Add(const std::string& path, const Contents& contents) {
  ABSL_RETURN_IF_ERROR(CheckWritable(path));
  std::random_device random;
  const std::string temporary = absl::StrCat(FolderOf(path), "/.stillvox-", absl::Hex(random()),
                                             absl::Hex(random()), ".partial");
  if (Descriptor fd(open(FolderOf(path).c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666));
      fd.valid() && access(LinkTo(fd).c_str(), F_OK) == 0) {
    pending_.push_back({temporary, path, std::move(fd)});
    return About(path, Fill(pending_.back().nameless, path, contents));
  }
  Descriptor fd(open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!fd.valid()) return About(path, absl::ErrnoToStatus(errno, "cannot create it"));
  pending_.push_back({temporary, path, Descriptor()});
  ABSL_RETURN_IF_ERROR(About(path, Fill(fd, path, contents)));
  // NFS may report a failed write only now.
  if (close(fd.Release()) != 0) return About(path, absl::ErrnoToStatus(errno, "cannot write it"));
  return absl::OkStatus();
}

std::string OutputFiles::Locate(const std::string& path) const {
  const auto file = std::ranges::find(pending_, path, &Pending::path);
  if (file == pending_.end()) return path;
  return file->nameless.valid() ? LinkTo(file->nameless) : file->temporary;
}

absl::Status OutputFiles::Commit() {
  // A link cannot replace a file, so it takes the temporary name first.
  for (const Pending& file : pending_) {
    const std::string source = LinkTo(file.nameless);
    if (file.nameless.valid() && linkat(AT_FDCWD, source.c_str(), AT_FDCWD, file.temporary.c_str(),
                                        AT_SYMLINK_FOLLOW) != 0) {
      return About(file.path, absl::ErrnoToStatus(errno, "cannot put it in place"));
    }
  }
  for (const Pending& file : pending_) {
    if (rename(file.temporary.c_str(), file.path.c_str()) != 0) {
      return About(file.path, absl::ErrnoToStatus(errno, "cannot put it in place"));
    }
  }
  pending_.clear();
  return absl::OkStatus();
}

absl::Status CheckWritable(const std::string& path) {
  struct stat about = {};
  if (stat(path.c_str(), &about) == 0) {
    if (!S_ISREG(about.st_mode)) return Invalid(path, ": it exists and is not a regular file");
  } else if (errno != ENOENT) {
    return About(path, absl::ErrnoToStatus(errno, "cannot create it"));
  }
  const std::string folder = FolderOf(path);
  if (access(folder.c_str(), W_OK | X_OK) != 0) {
    return About(path, absl::ErrnoToStatus(errno, "cannot write in the folder " + folder));
  }
  return absl::OkStatus();
}

}  // namespace stillvox::client
