#include "model/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <tuple>
#include <utility>

#include "core/check.h"

namespace octavo::model {
namespace {

[[noreturn]] void fail_with_errno(const std::filesystem::path& path) {
  const std::error_code cause(errno, std::generic_category());
  throw std::filesystem::filesystem_error("model.load", path, cause);
}

auto version_of(const struct stat& status) {
  return std::tuple(status.st_ino, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

}  // namespace

File::File(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0 || fstat(descriptor_, &opened_) != 0) fail_with_errno(path_);
}

File::~File() { close(descriptor_); }

void File::read(std::int64_t offset, std::span<std::byte> target) const {
  while (!target.empty()) {
    const ssize_t count = pread(descriptor_, target.data(), target.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno(path_);
    if (count == 0) fail_as_changed();
    target = target.subspan(count);
    offset += count;
  }
}

void File::check_unchanged() const {
  struct stat now = {};
  if (stat(path_.c_str(), &now) != 0 || version_of(now) != version_of(opened_)) fail_as_changed();
}

void File::fail_as_changed() const {
  fail("model.load: ", path_.native(),
       " changed while it was being read; load the model again once its files are complete");
}

}  // namespace octavo::model
