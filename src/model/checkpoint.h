#pragma once

// A checkpoint's tensors, found by name and checked. Every refusal is an `InvalidArgument` that
// names the tensor or its file.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "octavo/tensor.h"

namespace octavo::model {

using Shape = std::vector<std::int64_t>;

/// Such as "[2, 3]".
std::string describe(const Shape& shape);

/// Bytes that any number of threads may read at once.
class Storage {
 public:
  virtual ~Storage() = default;
  virtual void read(std::int64_t offset, std::span<std::byte> target) const = 0;
  /// Throws if the reads so far may not all have seen the same contents.
  virtual void check_unchanged() const = 0;
};

/// A dense tensor as a checkpoint stores it.
struct StoredTensor {
  std::shared_ptr<const Storage> storage = {};
  std::int64_t offset = 0;  ///< in bytes
  std::string dtype = {};   ///< as `name_of` spells it, or "uint8"; only checked if it is used
  Shape shape = {};
};

using Checkpoint = std::unordered_map<std::string, StoredTensor>;

/// A checkpoint's tensor that is known to be of a usable type. It owns nothing.
class FoundTensor {
 public:
  /// One of a floating-point type.
  FoundTensor(const Checkpoint& checkpoint, const std::string& name, bool may_be_fp8 = false);
  static FoundTensor of_type(const Checkpoint& checkpoint, const std::string& name,
                             std::string_view dtype);

  const std::string& name() const { return entry_->first; }
  const Shape& shape() const { return entry_->second.shape; }
  /// Of any but a tensor of uint8.
  DType dtype() const { return parse_dtype(entry_->second.dtype); }
  int element_bytes() const { return element_bytes_; }

  void require_shape(const Shape& expected) const;
  /// Copies `count` elements, from `first` on, as they are stored.
  void read(std::int64_t first, std::int64_t count, void* target) const;
  std::vector<float> floats() const;

 private:
  explicit FoundTensor(const Checkpoint::value_type& entry);

  const Checkpoint::value_type* entry_;
  int element_bytes_;
};

/// `Storage::check_unchanged` for all of it.
void check_unchanged(const Checkpoint& checkpoint);

}  // namespace octavo::model
