#pragma once

// A checkpoint's tensors, found by name and checked. Every refusal is an `InvalidArgument` that
// names the tensor.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "model/config.h"

namespace octavo::model {

/// A dense tensor as a checkpoint stores it, in host memory that someone else owns.
struct StoredTensor {
  std::span<const std::byte> bytes;
  std::string dtype;  ///< as `name_of` spells it; only checked if the model uses the tensor
  std::vector<std::int64_t> shape;
  /// The bytes lie in a read-only mapping of a file, so their pages can be dropped once read.
  bool file_backed = false;
};

/// Tensors by their Hugging Face names.
using Checkpoint = std::unordered_map<std::string, StoredTensor>;

/// A stored tensor, and the block of it that is wanted. A vector is one column.
struct Part {
  std::string name;
  std::vector<std::int64_t> shape;
  Range rows;
  Range columns = {0, 1};
};

/// The block that `part` names, as a host matrix in float32, BF16 or FP16.
TensorView find(const Checkpoint& checkpoint, const Part& part);
/// The same for a "*.weight" that may also be e4m3.
TensorView find_weight(const Checkpoint& checkpoint, const Part& part);
/// The block of a vector.
std::vector<float> read_vector(const Checkpoint& checkpoint, const Part& part);

/// The scales of an e4m3 weight's block, [rows] or [rows, groups], whether the checkpoint has one a
/// tensor, a row or a block.
std::vector<float> read_weight_scales(const Checkpoint& checkpoint, const Part& weight);
float read_input_scale(const Checkpoint& checkpoint, const Part& weight);

/// Keeps a tensor from counting as resident beside the weights made from it.
void drop_pages(const StoredTensor& stored);

}  // namespace octavo::model
