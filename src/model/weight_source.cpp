#include "model/weight_source.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/check.h"
#include "core/integer.h"
#include "core/random.h"
#include "model/stored_matrix.h"
#include "model/stored_narrow_matrix.h"

namespace octavo::model {
namespace {

/// That of a newly initialised model. Zeros would flatter a benchmark: they draw less power.
constexpr float dummy_deviation = 0.02F;
/// Of random FP8 codes: `random_bell` then just fills their range.
constexpr float dummy_code_deviation = 128;

ops::WeightFormat random_fp8_format(ops::Rounding rounding, const Layout& layout) {
  const ops::MatrixShape shape = layout.shape();
  const bool has_groups = rounding == ops::Rounding::per_group;
  const int block_rows = has_groups && layout.keeps_blocks() ? ops::group_columns : 1;
  const std::int64_t groups = has_groups ? ceil_div(shape.columns, ops::group_columns) : 1;
  return {.dtype = DType::e4m3,
          .scales = std::vector(ceil_div(shape.stacked_rows(), block_rows) * groups,
                                dummy_deviation / dummy_code_deviation),
          .block_rows = block_rows,
          .input = {.rounding = rounding, .fixed_scale = 1.0F / 32}};
}

ops::NarrowFormat random_narrow_format(const Packing& packing, const Layout& layout) {
  const Range share = layout.column_share;
  ops::ColumnGroups groups =
      ops::ColumnGroups::in_order(share.begin, share.count, packing.group_width(layout.columns));
  if (packing.is_reordered) {
    groups.order.resize(share.count);
    std::iota(groups.order.begin(), groups.order.end(), 0);
    std::ranges::sort(groups.order, {}, [](int column) { return random_bits(0, column); });
  }
  ops::NarrowFormat format = packing.format();
  format.groups.assign(packing.is_reordered ? layout.experts : 1, groups);
  return format;
}

}  // namespace

WeightSource::WeightSource(DType dtype, const Checkpoint* checkpoint, const Rank& rank,
                           KeepGoing keep_going)
    : dtype_(dtype),
      checkpoint_(checkpoint),
      rank_(&rank),
      keep_going_(std::move(keep_going)),
      maker_(ops::make_matrix_maker(rank.driver.device(), dtype)) {}

std::unique_ptr<ops::Matrix> WeightSource::matrix(const WeightSpec& spec, const Layout& layout) {
  require<Error>(keep_going_(), "model.load: interrupted");
  auto made = checkpoint_ != nullptr ? stored_matrix(spec, layout) : random_matrix(spec, layout);
  if (made) bytes_ += made->bytes();
  if (made && (layout.holder == Holder::shares || spec.packing)) kinds_.insert(made->kind());
  return made;
}

std::unique_ptr<ops::Matrix> WeightSource::stored_matrix(const WeightSpec& spec,
                                                         const Layout& layout) {
  if (spec.packing) return narrow_matrix(spec, layout);
  const StoredMatrix stored(*checkpoint_, spec, layout);
  ops::WeightFormat format{.dtype = dtype_};
  if (stored.dtype() == DType::e4m3) {
    format = stored.fp8_format();
  } else if (spec.quantize) {
    format = {.dtype = DType::e4m3, .input = {.rounding = spec.rounding}};
  }
  if (!maker_) return count(layout.shape(), format);
  format.must_be_packed = packs_all() && !layout.is_read_by_row;
  const DType dtype = format.dtype == DType::e4m3 ? stored.dtype() : dtype_;
  const auto read = [&](std::int64_t first, std::int64_t rows, void* target) {
    stored.read(first, rows, dtype, target);
  };
  return maker_->load(layout.shape(), format, {.dtype = dtype, .read = read});
}

std::unique_ptr<ops::Matrix> WeightSource::narrow_matrix(const WeightSpec& spec,
                                                         const Layout& layout) {
  const StoredNarrowMatrix stored(*checkpoint_, spec, layout);
  const ops::WeightFormat format{.dtype = dtype_, .narrow = stored.format()};
  if (!maker_) return count(layout.shape(), format);
  const auto read = [&](std::int64_t first, std::int64_t rows, void* target) {
    stored.read(first, rows, target);
  };
  return maker_->load(layout.shape(), format, {.read = read});
}

std::unique_ptr<ops::Matrix> WeightSource::random_matrix(const WeightSpec& spec,
                                                         const Layout& layout) {
  ops::WeightFormat format{.dtype = dtype_};
  if (spec.packing) {
    format.narrow = random_narrow_format(*spec.packing, layout);
  } else if (spec.quantize) {
    format = random_fp8_format(spec.rounding, layout);
  }
  if (!maker_) return count(layout.shape(), format);
  format.must_be_packed = packs_all() && !layout.is_read_by_row;
  std::uint64_t& earlier = layout.holder == Holder::every_rank ? common_ : own_;
  const int share = layout.sections.front().share.begin + layout.column_share.begin;
  return maker_->random(layout.shape(), format,
                        format.dtype == DType::e4m3 ? dummy_code_deviation : dummy_deviation,
                        random_bits(earlier++, share));
}

std::nullptr_t WeightSource::count(const ops::MatrixShape& shape, const ops::WeightFormat& format) {
  if (format.narrow) {
    bytes_ += shape.stacked_rows() * format.narrow->row().bytes;
    return nullptr;
  }
  bytes_ += shape.stacked_rows() * shape.columns * size_of(format.dtype);
  if (format.dtype == DType::e4m3) {
    bytes_ += std::max(shape.stacked_rows(), std::ssize(format.scales)) * sizeof(float);
  }
  return nullptr;
}

float WeightSource::factor(const VectorSpec& spec) const {
  if (!spec || checkpoint_ == nullptr) return 1;
  const float value = read_vector(*checkpoint_, spec, {{1}}).front();
  require(std::isfinite(value), "model.load: ", spec.tensors.front(), " holds ", value,
          ", but it must be finite");
  return value;
}

device::Tensor WeightSource::vector(const VectorSpec& spec, const Sections& sections, float dummy,
                                    int stack, int taps) {
  if (!spec) return {};
  const int height = std::max(stack, taps);
  const int width = rows_in_shares(sections);
  const std::vector<float> values =
      checkpoint_ != nullptr ? read_vector(*checkpoint_, spec, sections, stack, taps)
                             : std::vector(std::max(height, 1) * width, dummy * spec.factor);
  bytes_ += values.size() * sizeof(float);
  if (rank_ == nullptr) return {};
  device::Tensor loaded = height > 0 ? device::Tensor(rank_->driver, DType::f32, {height, width})
                                     : device::Tensor(rank_->driver, DType::f32, {width});
  rank_->driver.copy(loaded.data, values.data(), loaded.bytes(), rank_->stream);
  return loaded;
}

}  // namespace octavo::model
