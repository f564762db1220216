#include "model/stored_matrix.h"

#include <algorithm>
#include <span>

#include "core/check.h"
#include "core/codec.h"
#include "core/integer.h"
#include "model/stored_scales.h"

namespace octavo::model {
namespace {

using ops::group_columns;

/// The NaN codes are 0x7f and 0xff. With no early exit, the loop is vectorised.
bool has_nan_code(std::span<const std::uint8_t> codes) {
  std::uint8_t largest = 0;
  for (const std::uint8_t code : codes) largest = std::max<std::uint8_t>(largest, code & 0x7f);
  return largest == 0x7f;
}

}  // namespace

StoredMatrix::StoredMatrix(const Checkpoint& checkpoint, const WeightSpec& spec,
                           const Layout& layout)
    : checkpoint_(checkpoint), spec_(spec), layout_(layout), rows_(spec, layout) {
  for (const MatrixNames& names : spec.tensors) {
    const bool may_be_fp8 = !names.scales.empty() && !spec.is_transposed;
    const int rows = rows_.rows_of(tensors_.size());
    tensors_.emplace_back(
        FoundTensor(checkpoint, names.values, may_be_fp8), rows_.stack(),
        spec.is_transposed ? Shape{layout.columns, rows} : Shape{rows, layout.columns});
  }

  const FoundTensor& first = tensors_.front().tensor();
  dtype_ = first.dtype();
  for (const Grid& grid : tensors_) {
    const DType own = grid.tensor().dtype();
    require_alike((own == DType::e4m3) == (dtype_ == DType::e4m3), first.name(),
                  grid.tensor().name());
    if (own != dtype_) dtype_ = DType::f32;
  }
}

ops::WeightFormat StoredMatrix::fp8_format() const {
  ops::WeightFormat format{.dtype = DType::e4m3, .input = {.rounding = spec_.rounding}};
  std::vector<StoredScales> stored;
  float input_scale = 0;
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const MatrixNames& names = spec_.tensors[i];
    const FoundTensor& weight = tensors_[i].tensor();
    stored.emplace_back(FoundTensor(checkpoint_, names.scales), weight, layout_.column_share);
    require_alike(stored[i].groups() == stored[0].groups(), spec_.tensors[0].values, names.values);
    if (spec_.rounding != ops::Rounding::fixed) continue;
    input_scale = std::max(input_scale, largest_scale({checkpoint_, names.input_scale}, weight));
    format.input.fixed_scale = input_scale;
  }

  const auto has_own_blocks = [&](const StoredRows::Piece& piece) {
    return stored[piece.tensor].has_blocks() && piece.is_aligned_to(group_columns);
  };
  if (layout_.keeps_blocks() && std::ranges::all_of(rows_.pieces(), has_own_blocks)) {
    format.block_rows = group_columns;
  }
  for (const StoredRows::Piece& piece : rows_.pieces()) {
    for (int row = 0; row < piece.section->share.count; row += format.block_rows) {
      const std::span scales = stored[piece.tensor].of_row(piece.expert, piece.stored_row(row));
      format.scales.insert(format.scales.end(), scales.begin(), scales.end());
    }
  }
  return format;
}

void StoredMatrix::read(std::int64_t first, std::int64_t count, DType dtype, void* target) const {
  const std::int64_t row_bytes = std::int64_t{layout_.column_share.count} * size_of(dtype);
  for (const StoredRows::Run& run : rows_.runs(first, count)) {
    read_run(run, dtype, static_cast<std::byte*>(target) + (run.first - first) * row_bytes);
  }
}

void StoredMatrix::read_run(const StoredRows::Run& run, DType dtype, std::byte* target) const {
  const Grid& grid = tensors_[run.piece.tensor];
  const DType stored = grid.tensor().dtype();
  const Range share = layout_.column_share;
  const std::int64_t count = std::ssize(run.places);
  if (share.count == layout_.columns && stored == dtype && !spec_.is_transposed &&
      run.is_whole_span()) {
    grid.read_rows(run.piece.expert, run.span, target);
  } else {
    const Slab whole = spec_.is_transposed ? grid.columns(run.piece.expert, run.span)
                                           : grid.rows(run.piece.expert, run.span);
    for (std::int64_t row = 0; row < count; ++row) {
      convert(whole.at(run.places[row], share.begin), stored,
              target + row * share.count * size_of(dtype), dtype, share.count);
    }
  }
  require(dtype != DType::e4m3 || !has_nan_code(std::span(reinterpret_cast<std::uint8_t*>(target),
                                                          count * share.count)),
          "model.load: ", grid.tensor().name(), " holds NaN; quantise the model again");
}

std::vector<float> read_vector(const Checkpoint& checkpoint, const VectorSpec& spec,
                               const Sections& sections, int stack, int taps) {
  const Layout layout{.sections = sections, .columns = 1, .experts = std::max(stack, 1)};
  const StoredRows rows({.tensors = std::vector<MatrixNames>(spec.tensors.size()),
                         .is_stacked = stack > 0,
                         .is_interleaved = spec.is_interleaved},
                        layout);
  std::vector<std::vector<float>> stored;
  for (const std::string& name : spec.tensors) {
    const int count = rows.rows_of(stored.size());
    const Grid grid({checkpoint, name}, stack, taps > 0 ? Shape{count, 1, taps} : Shape{count});
    stored.push_back(grid.tensor().floats());
  }
  std::vector<float> share;
  const std::int64_t width = std::max(taps, 1);
  for (int tap = 0; tap < width; ++tap) {
    for (const StoredRows::Piece& piece : rows.pieces()) {
      const float* own =
          &stored[piece.tensor][width * piece.expert * rows.rows_of(piece.tensor) + tap];
      for (int row = 0; row < piece.section->share.count; ++row) {
        share.push_back((own[width * piece.stored_row(row)] + spec.offset) * spec.factor);
      }
    }
  }
  return share;
}

}  // namespace octavo::model
