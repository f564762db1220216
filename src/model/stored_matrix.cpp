#include "model/stored_matrix.h"

#include <algorithm>
#include <memory>
#include <span>

#include "core/check.h"
#include "core/codec.h"
#include "core/integer.h"
#include "model/stored_scales.h"

namespace octavo::model {
namespace {

using ops::group_columns;

/// The rows of each of `tensors` that together hold `sections`.
std::vector<int> rows_of_tensors(const Sections& sections, std::size_t tensors) {
  require(tensors == 1 || tensors == sections.size(), "model: a weight of ", sections.size(),
          " sections cannot be stored in ", tensors, " tensors");
  std::vector<int> rows(tensors);
  for (std::size_t i = 0; i < sections.size(); ++i) rows[i % tensors] += sections[i].rows;
  return rows;
}

/// The NaN codes are 0x7f and 0xff. With no early exit, the loop is vectorised.
bool has_nan_code(std::span<const std::uint8_t> codes) {
  std::uint8_t largest = 0;
  for (const std::uint8_t code : codes) largest = std::max<std::uint8_t>(largest, code & 0x7f);
  return largest == 0x7f;
}

}  // namespace

StoredMatrix::StoredMatrix(const Checkpoint& checkpoint, const WeightSpec& spec,
                           const Layout& layout)
    : checkpoint_(checkpoint), spec_(spec), layout_(layout) {
  const std::size_t repeats = spec.is_stacked ? 1 : layout.experts;
  require(spec.tensors.size() % repeats == 0, "model: ", layout.experts,
          " experts cannot be stored in ", spec.tensors.size(), " tensors");
  const std::vector<int> rows = rows_of_tensors(layout.sections, spec.tensors.size() / repeats);
  for (const MatrixNames& names : spec.tensors) {
    Shape shape = {rows[tensors_.size() % rows.size()], layout.columns};
    if (spec.is_stacked) shape.insert(shape.begin(), layout.experts);
    tensors_.emplace_back(checkpoint, names.values, !names.scales.empty()).require_shape(shape);
  }

  dtype_ = tensors_.front().dtype();
  for (const FoundTensor& tensor : tensors_) {
    require_alike((tensor.dtype() == DType::e4m3) == (dtype_ == DType::e4m3), tensor);
    if (tensor.dtype() != dtype_) dtype_ = DType::f32;
  }

  for (int expert = 0; expert < layout.experts; ++expert) {
    int first_row = 0;
    for (std::size_t i = 0; i < layout.sections.size(); ++i) {
      pieces_.push_back({.tensor = expert % repeats * rows.size() + i % rows.size(),
                         .section = &layout.sections[i],
                         .expert = spec.is_stacked ? expert : 0,
                         .first_row = first_row});
      if (rows.size() == 1) first_row += layout.sections[i].rows;
    }
  }
}

void StoredMatrix::require_alike(bool are_alike, const FoundTensor& other) const {
  require(are_alike, "model.load: ", tensors_.front().name(), " and ", other.name(),
          " are multiplied together, but not quantised alike; use a checkpoint in which they are");
}

ops::WeightFormat StoredMatrix::fp8_format() const {
  ops::WeightFormat format{.dtype = DType::e4m3, .input = {.rounding = spec_.rounding}};
  std::vector<StoredScales> stored;
  float input_scale = 0;
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const MatrixNames& names = spec_.tensors[i];
    stored.emplace_back(FoundTensor(checkpoint_, names.scales), tensors_[i], layout_.column_share);
    require_alike(stored[i].groups() == stored[0].groups(), tensors_[i]);
    if (spec_.rounding != ops::Rounding::fixed) continue;
    input_scale =
        std::max(input_scale, largest_scale({checkpoint_, names.input_scale}, tensors_[i]));
    format.input.fixed_scale = input_scale;
  }

  const auto has_own_blocks = [&](const Piece& piece) {
    return stored[piece.tensor].has_blocks() && piece.first_row % group_columns == 0;
  };
  if (layout_.keeps_blocks() && std::ranges::all_of(pieces_, has_own_blocks)) {
    format.block_rows = group_columns;
  }
  for (const Piece& piece : pieces_) {
    for (int row = 0; row < piece.section->share.count; row += format.block_rows) {
      const std::span scales = stored[piece.tensor].of_row(
          piece.expert, piece.first_row + piece.section->stored_row(row));
      format.scales.insert(format.scales.end(), scales.begin(), scales.end());
    }
  }
  return format;
}

void StoredMatrix::read(std::int64_t first, std::int64_t count, DType dtype, void* target) const {
  const int rows_each = rows_in_shares(layout_.sections);
  auto* next = static_cast<std::byte*>(target);
  while (count > 0) {
    const Piece* piece = &pieces_[first / rows_each * layout_.sections.size()];
    auto row = static_cast<int>(first % rows_each);
    while (row >= piece->section->share.count) row -= piece++->section->share.count;

    // The longest run of rows that are stored one after another.
    const Section& section = *piece->section;
    const int stored_row = section.stored_row(row);
    const std::int64_t most = std::min<std::int64_t>(count, section.share.count - row);
    int run = 1;
    while (run < most && section.stored_row(row + run) == stored_row + run) ++run;

    const FoundTensor& tensor = tensors_[piece->tensor];
    const std::int64_t earlier_experts = piece->expert * tensor.shape()[1];
    read_rows(tensor, earlier_experts + piece->first_row + stored_row, run, dtype, next);
    next += std::int64_t{run} * layout_.column_share.count * size_of(dtype);
    first += run;
    count -= run;
  }
}

void StoredMatrix::read_rows(const FoundTensor& tensor, std::int64_t first, std::int64_t count,
                             DType dtype, std::byte* target) const {
  const std::int64_t columns = layout_.columns;
  const Range share = layout_.column_share;
  if (share.count == columns && tensor.dtype() == dtype) {
    tensor.read(first * columns, count * columns, target);
  } else {
    const int bytes = size_of(tensor.dtype());
    const auto whole = std::make_unique_for_overwrite<std::byte[]>(count * columns * bytes);
    tensor.read(first * columns, count * columns, whole.get());
    for (std::int64_t row = 0; row < count; ++row) {
      convert(&whole[(row * columns + share.begin) * bytes], tensor.dtype(),
              target + row * share.count * size_of(dtype), dtype, share.count);
    }
  }
  require(dtype != DType::e4m3 || !has_nan_code(std::span(reinterpret_cast<std::uint8_t*>(target),
                                                          count * share.count)),
          "model.load: ", tensor.name(), " holds NaN; quantise the model again");
}

std::vector<float> read_vector(const Checkpoint& checkpoint, const VectorSpec& spec,
                               const Sections& sections) {
  const std::vector<int> rows = rows_of_tensors(sections, spec.tensors.size());
  std::vector<float> whole;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const FoundTensor tensor(checkpoint, spec.tensors[i]);
    tensor.require_shape({rows[i]});
    std::ranges::copy(tensor.floats(), std::back_inserter(whole));
  }
  std::vector<float> share;
  const float* stored = whole.data();
  for (const Section& section : sections) {
    for (int row = 0; row < section.share.count; ++row) {
      share.push_back(stored[section.stored_row(row)] + spec.offset);
    }
    stored += section.rows;
  }
  return share;
}

}  // namespace octavo::model
