#include "client/node/spool.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>

#include "absl/log/log.h"
#include "client/library/errors.h"
#include "client/node/clock.h"

namespace stillvox::client::node {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMinimumCharge = 16 << 10;

absl::Status Failure(const char* verb, const Path& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", verb, " ", path.string()));
}

absl::StatusOr<Descriptor> LockPrivately(const Path& root) {
  Descriptor folder(open(root.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  struct stat facts = {};
  if (!folder.valid() || fstat(folder.get(), &facts) != 0) return Failure("open the spool", root);
  if ((facts.st_mode & S_ISVTX) != 0 || facts.st_uid != geteuid()) {
    return Invalid("the spool ", root.string(),
                   " is a shared folder, or another user's; name one for the node alone, such as a "
                   "new folder inside it");
  }
  // A node that was just killed takes a moment to let go.
  const absl::Time deadline = Now() + absl::Seconds(1);
  while (flock(folder.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return Failure("lock the spool", root);
    if (Now() > deadline) return Invalid("another node uses the spool ", root.string());
    absl::SleepFor(kTick);
  }
  if (fchmod(folder.get(), 0700) != 0) return Failure("keep others out of the spool", root);
  return folder;
}

}  // namespace

absl::Status Sync(const Path& path) {
  const Descriptor fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return fd.valid() && fsync(fd.get()) == 0 ? absl::OkStatus() : Failure("sync", path);
}

absl::Status MakeFolder(const Path& path) {
  return mkdir(path.c_str(), 0700) == 0 || errno == EEXIST ? absl::OkStatus()
                                                           : Failure("make", path);
}

absl::Status Rename(const Path& from, const Path& to) {
  return rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : Failure("make", to);
}

void Remove(const Path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  if (error) LOG(ERROR) << "cannot remove " << path.string() << ": " << error.message();
}

bool DiskHasRoom(const Path& folder, int64_t bytes) {
  std::error_code error;
  const fs::space_info space = fs::space(folder, error);
  return !error && space.available >= static_cast<uintmax_t>(bytes);
}

int64_t ChargeOf(const Path& file) {
  struct stat facts = {};
  stat(file.c_str(), &facts);
  return std::max<int64_t>(facts.st_size, kMinimumCharge);
}

std::vector<uint64_t> FoldersIn(const Path& parent) {
  std::vector<uint64_t> numbers;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(parent, error)) {
    if (const auto number = ParseHex(entry.path().filename().string())) numbers.push_back(*number);
  }
  return numbers;
}

std::map<Key, int64_t> FilesIn(const Path& folder) {
  std::map<Key, int64_t> files;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (const auto key = Key::FromFileName(entry.path().filename().string())) {
      files[*key] = ChargeOf(entry.path());
    }
  }
  return files;
}

absl::StatusOr<std::unique_ptr<Spool>> Spool::Open(const Path& root, int64_t limit) {
  std::error_code error;
  const bool is_new = fs::create_directories(root, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot make the spool " + root.string());
  ABSL_ASSIGN_OR_RETURN(Descriptor lock, LockPrivately(root));
  const Layout layout = {root};
  for (const Path& folder : {layout.Incoming(), layout.Outgoing(), layout.Work()}) {
    ABSL_RETURN_IF_ERROR(MakeFolder(folder));
  }
  ABSL_RETURN_IF_ERROR(Sync(root));
  if (is_new) {
    ABSL_RETURN_IF_ERROR(Sync(root / ".."));
  }
  for (const uint64_t number : FoldersIn(layout.Work())) Remove(layout.Work(number));
  uint64_t first = absl::GetCurrentTimeNanos();
  for (const uint64_t number : FoldersIn(layout.Outgoing())) first = std::max(first, number + 1);
  return std::make_unique<Spool>(root, std::move(lock), limit, first);
}

bool Spool::Reserve(int64_t bytes) {
  for (int64_t used = used_; used + bytes <= limit_;) {
    if (used_.compare_exchange_weak(used, used + bytes)) return true;
  }
  return false;
}

}  // namespace stillvox::client::node
