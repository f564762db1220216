#pragma once

#include <sys/stat.h>

#include <filesystem>

#include "model/checkpoint.h"

namespace octavo::model {

/// An open file, read with `pread`. A mapping would count as resident beside the weights made from
/// it, and would end the process with SIGBUS if the file were truncated.
class File final : public Storage {
 public:
  /// Here and in `read`, what the system refuses is a `std::filesystem::filesystem_error`.
  explicit File(std::filesystem::path path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() override;

  /// When it was opened.
  std::int64_t size() const { return opened_.st_size; }
  void read(std::int64_t offset, std::span<std::byte> target) const override;
  /// Its path must still lead to it, and it must not have been written to.
  void check_unchanged() const override;

 private:
  [[noreturn]] void fail_as_changed() const;

  std::filesystem::path path_;
  int descriptor_;
  struct stat opened_ = {};
};

}  // namespace octavo::model
