#include "model/stored_narrow_matrix.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <span>

#include "core/integer.h"

namespace octavo::model {
namespace {

/// Brings together the columns of each of `count` groups, given each column's group.
ops::ColumnGroups sort_columns(std::span<const std::int32_t> group_of, int count) {
  ops::ColumnGroups groups{.ends = std::vector<std::int32_t>(count),
                           .order = std::vector<std::int32_t>(group_of.size())};
  for (const std::int32_t group : group_of) ++groups.ends[group];
  // Each entry starts at its group's beginning, and moves to its end as the columns are placed.
  std::exclusive_scan(groups.ends.begin(), groups.ends.end(), groups.ends.begin(), 0);
  for (int column = 0; column < std::ssize(group_of); ++column) {
    groups.order[groups.ends[group_of[column]]++] = column;
  }
  return groups;
}

}  // namespace

StoredNarrowMatrix::StoredNarrowMatrix(const Checkpoint& checkpoint, const WeightSpec& spec,
                                       const Layout& layout)
    : layout_(layout), rows_(spec, layout), format_(spec.packing.value().format()) {
  for (const MatrixNames& names : spec.tensors) {
    const PackedTensor& tensor =
        tensors_.emplace_back(checkpoint, names, *spec.packing, rows_.stack(),
                              rows_.rows_of(tensors_.size()), layout.columns);
    require_alike(tensor.scale_type() == tensors_.front().scale_type(), spec.tensors.front().scales,
                  names.scales);
  }
  format_.scale_type = tensors_.front().scale_type();
  find_groups(spec.packing->group_width(layout.columns));
}

void StoredNarrowMatrix::find_groups(int group_width) {
  const Range share = layout_.column_share;
  const std::size_t sections = layout_.sections.size();
  bool is_in_order = true;
  for (int expert = 0; expert < layout_.experts; ++expert) {
    const std::span pieces = std::span(rows_.pieces()).subspan(expert * sections, sections);
    const PackedTensor& leader = tensors_[pieces.front().tensor];
    const std::vector<std::int32_t> group_of = leader.column_groups(pieces.front().expert);
    for (const StoredRows::Piece& piece : pieces.subspan(1)) {
      const PackedTensor& other = tensors_[piece.tensor];
      require_alike(other.column_groups(piece.expert) == group_of, leader.name(), other.name());
    }
    for (int i = 0; i < layout_.columns; ++i) is_in_order &= group_of[i] == i / group_width;
    format_.groups.push_back(sort_columns(std::span(group_of).subspan(share.begin, share.count),
                                          ceil_div(layout_.columns, group_width)));
  }
  if (is_in_order) {
    format_.groups = {ops::ColumnGroups::in_order(share.begin, share.count, group_width)};
    first_group_ = share.begin / group_width;
  }
}

void StoredNarrowMatrix::read(std::int64_t first, std::int64_t count, void* target) const {
  const ops::NarrowRow parts = format_.row();
  auto* row = static_cast<std::byte*>(target);
  for (const StoredRows::Run& run : rows_.runs(first, count)) {
    const PackedTensor& tensor = tensors_[run.piece.tensor];
    const Slab codes = tensor.codes(run.piece.expert, run.span);
    const Slab scales = tensor.scales(run.piece.expert, run.span);
    const std::optional<Slab> zero_points = tensor.zero_points(run.piece.expert, run.span);
    const float factor = tensor.factor(run.piece.expert);
    const ops::ColumnGroups& groups = format_.groups_of(run.first / layout_.shape().rows);
    for (const int place : run.places) {
      copy_codes(codes.at(place), groups, row);
      std::copy_n(scales.at(place, first_group_), parts.zero_points - parts.scales,
                  row + parts.scales);
      if (format_.has_zero_points) {
        std::copy_n(zero_points->at(place, first_group_), format_.group_count(),
                    row + parts.zero_points);
      }
      if (format_.has_factor) std::memcpy(row + parts.factor, &factor, sizeof(factor));
      row += parts.bytes;
    }
  }
}

void StoredNarrowMatrix::copy_codes(const std::byte* stored, const ops::ColumnGroups& groups,
                                    std::byte* target) const {
  const int bits = bits_of(format_.code);
  const Range share = layout_.column_share;
  if (groups.order.empty() && share.begin * bits % 8 == 0) {
    std::copy_n(stored + share.begin * bits / 8, ceil_div(share.count * bits, 8), target);
    return;
  }
  const std::int32_t* order = groups.order.empty() ? nullptr : groups.order.data();
  const auto code = [&](int i) {
    return i < share.count ? ops::code_at(stored, bits, share.begin + (order ? order[i] : i)) : 0;
  };
  for (int i = 0; i < share.count; i += 8 / bits) {
    *target++ = static_cast<std::byte>(bits == 8 ? code(i) : code(i) | code(i + 1) << 4);
  }
}

}  // namespace octavo::model
