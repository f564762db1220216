#include "model/checkpoint.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <string_view>

#include "core/check.h"
#include "core/codec.h"
#include "core/integer.h"

namespace octavo::model {
namespace {

using Shape = std::vector<std::int64_t>;
using ops::group_columns;

std::string describe(const Shape& shape) {
  std::string text;
  for (const std::int64_t size : shape) text += concat(text.empty() ? "" : ", ", size);
  return concat('[', text, ']');
}

const StoredTensor& look_up(const Checkpoint& checkpoint, const std::string& name) {
  const auto found = checkpoint.find(name);
  require(found != checkpoint.end(), "model.load: the checkpoint has no tensor ", name,
          "; check that its files are complete and belong with its config.json");
  return found->second;
}

/// The whole of a tensor with at most two axes, as a matrix.
TensorView view_of(const std::string& name, const StoredTensor& stored, bool may_be_fp8) {
  const std::string& dtype = stored.dtype;
  require(dtype == "float32" || dtype == "float16" || dtype == "bfloat16" ||
              (may_be_fp8 && dtype == "fp8_e4m3"),
          "model.load: ", name, " is ", dtype, "; use a checkpoint that has it in ",
          may_be_fp8 ? "fp8_e4m3, " : "", "float32, float16 or bfloat16");
  Shape shape = stored.shape;
  shape.resize(2, 1);
  const TensorView whole =
      TensorView::dense(const_cast<std::byte*>(stored.bytes.data()), parse_dtype(dtype),
                        Device::cpu(), {shape[0], shape[1]});
  const std::int64_t bytes = whole.elements() * size_of(whole.dtype);
  require(std::ssize(stored.bytes) == bytes, "model.load: ", name, " needs ", bytes,
          " bytes, but has ", stored.bytes.size(), "; the file is damaged, so fetch it again");
  return whole;
}

TensorView find_block(const Checkpoint& checkpoint, const Part& part, bool may_be_fp8) {
  const StoredTensor& stored = look_up(checkpoint, part.name);
  require(stored.shape == part.shape, "model.load: ", part.name, " is ", describe(stored.shape),
          ", but the config calls for ", describe(part.shape),
          "; check that config.json belongs with these weights");
  return view_of(part.name, stored, may_be_fp8)
      .slice(0, part.rows.begin, part.rows.count)
      .slice(1, part.columns.begin, part.columns.count);
}

std::vector<float> floats_of(const TensorView& contiguous) {
  std::vector<float> values(contiguous.elements());
  convert(contiguous.data, contiguous.dtype, values.data(), DType::f32, contiguous.elements());
  return values;
}

bool is_single(const Shape& shape) {
  return shape.empty() || shape == Shape{1} || shape == Shape{1, 1};
}

std::vector<float> read_scales(const std::string& name, const StoredTensor& stored) {
  std::vector<float> scales = floats_of(view_of(name, stored, false));
  for (const float scale : scales) {
    require(std::isfinite(scale) && scale > 0, "model.load: ", name, " holds ", scale,
            ", but a scale must be positive and finite; quantise the model again");
  }
  return scales;
}

/// From "x.weight" and "input_scale", "x.input_scale".
std::string sibling(const Part& weight, std::string_view name) {
  return concat(weight.name.substr(0, weight.name.rfind('.') + 1), name);
}

}  // namespace

TensorView find(const Checkpoint& checkpoint, const Part& part) {
  return find_block(checkpoint, part, false);
}

TensorView find_weight(const Checkpoint& checkpoint, const Part& part) {
  return find_block(checkpoint, part, true);
}

std::vector<float> read_vector(const Checkpoint& checkpoint, const Part& part) {
  return floats_of(find(checkpoint, part));
}

std::vector<float> read_weight_scales(const Checkpoint& checkpoint, const Part& weight) {
  const std::string plain = sibling(weight, "weight_scale");
  const std::string inverse = plain + "_inv";  // a multiplier too, despite its name
  const std::string& name = checkpoint.contains(inverse) ? inverse : plain;
  require(checkpoint.contains(name), "model.load: ", weight.name,
          " is FP8, but the checkpoint has ", "neither ", plain, " nor ", inverse,
          "; check that its files are complete");
  const StoredTensor& stored = look_up(checkpoint, name);

  const std::int64_t rows = weight.shape[0];
  const Shape blocks = {ceil_div(rows, group_columns), ceil_div(weight.shape[1], group_columns)};
  const bool by_row = stored.shape == Shape{rows} || stored.shape == Shape{rows, 1};
  const bool by_block = !by_row && stored.shape == blocks;
  require(by_row || by_block || is_single(stored.shape), "model.load: ", name, " is ",
          describe(stored.shape), ", but the scales of ", describe(weight.shape), " must be [1], ",
          describe({rows, 1}), " or ", describe(blocks));
  require(!by_block || weight.columns.begin % group_columns == 0, "model.load: a rank's share of ",
          weight.name, " starts at column ", weight.columns.begin,
          ", inside a block of scales; use fewer ranks");

  const std::vector<float> stored_scales = read_scales(name, stored);
  const int first_group = weight.columns.begin / group_columns;
  const int groups = by_block ? ceil_div(weight.columns.count, group_columns) : 1;
  std::vector<float> scales;
  for (int row = weight.rows.begin; row < weight.rows.begin + weight.rows.count; ++row) {
    const std::int64_t first = by_block ? row / group_columns * blocks[1] + first_group
                               : by_row ? row
                                        : 0;
    scales.insert(scales.end(), &stored_scales[first], &stored_scales[first] + groups);
  }
  return scales;
}

float read_input_scale(const Checkpoint& checkpoint, const Part& weight) {
  const std::string name = sibling(weight, "input_scale");
  const StoredTensor& stored = look_up(checkpoint, name);
  require(is_single(stored.shape), "model.load: ", name, " is ", describe(stored.shape),
          ", but it must be one number");
  return read_scales(name, stored).front();
}

void drop_pages(const StoredTensor& stored) {
  if (!stored.file_backed) return;
  auto* begin = const_cast<std::byte*>(stored.bytes.data());
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(begin) % sysconf(_SC_PAGESIZE);
  madvise(begin - lead, lead + stored.bytes.size(), MADV_DONTNEED);
}

}  // namespace octavo::model
