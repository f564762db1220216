#include "model/checkpoint.h"

#include <functional>
#include <numeric>
#include <unordered_set>

#include "core/check.h"
#include "core/codec.h"

namespace octavo::model {
namespace {

const Checkpoint::value_type& find(const Checkpoint& checkpoint, const std::string& name) {
  const auto found = checkpoint.find(name);
  require(found != checkpoint.end(), "model.load: the checkpoint has no tensor ", name,
          "; check that its files are complete and belong with its config.json");
  return *found;
}

const Checkpoint::value_type& find_floats(const Checkpoint& checkpoint, const std::string& name,
                                          bool may_be_fp8) {
  const Checkpoint::value_type& entry = find(checkpoint, name);
  const std::string& dtype = entry.second.dtype;
  require(dtype == "float32" || dtype == "float16" || dtype == "bfloat16" ||
              (may_be_fp8 && dtype == "fp8_e4m3"),
          "model.load: ", name, " is ", dtype, "; use a checkpoint that has it in ",
          may_be_fp8 ? "fp8_e4m3, " : "", "float32, float16 or bfloat16");
  return entry;
}

}  // namespace

std::string describe(const Shape& shape) {
  std::string text;
  for (const std::int64_t size : shape) text += concat(text.empty() ? "" : ", ", size);
  return concat('[', text, ']');
}

FoundTensor::FoundTensor(const Checkpoint::value_type& entry)
    : entry_(&entry), element_bytes_(entry.second.dtype == "uint8" ? 1 : size_of(dtype())) {}

FoundTensor::FoundTensor(const Checkpoint& checkpoint, const std::string& name, bool may_be_fp8)
    : FoundTensor(find_floats(checkpoint, name, may_be_fp8)) {}

FoundTensor FoundTensor::of_type(const Checkpoint& checkpoint, const std::string& name,
                                 std::string_view dtype) {
  const Checkpoint::value_type& entry = find(checkpoint, name);
  require(entry.second.dtype == dtype, "model.load: ", name, " is ", entry.second.dtype,
          ", but the config calls for ", dtype,
          "; check that config.json belongs with these weights");
  return FoundTensor(entry);
}

void FoundTensor::require_shape(const Shape& expected) const {
  if (shape() == expected) return;
  fail("model.load: ", name(), " is ", describe(shape()), ", but the config calls for ",
       describe(expected), "; check that config.json belongs with these weights");
}

void FoundTensor::read(std::int64_t first, std::int64_t count, void* target) const {
  const StoredTensor& stored = entry_->second;
  stored.storage->read(stored.offset + first * element_bytes_,
                       std::span(static_cast<std::byte*>(target), count * element_bytes_));
}

std::vector<float> FoundTensor::floats() const {
  const std::int64_t count =
      std::accumulate(shape().begin(), shape().end(), std::int64_t{1}, std::multiplies{});
  std::vector<std::byte> stored(count * element_bytes_);
  read(0, count, stored.data());
  std::vector<float> values(count);
  convert(stored.data(), dtype(), values.data(), DType::f32, count);
  return values;
}

void check_unchanged(const Checkpoint& checkpoint) {
  std::unordered_set<const Storage*> checked;
  for (const auto& [name, tensor] : checkpoint) {
    if (checked.insert(tensor.storage.get()).second) tensor.storage->check_unchanged();
  }
}

}  // namespace octavo::model
