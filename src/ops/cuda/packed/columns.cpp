#include "ops/cuda/packed/columns.h"

#include <algorithm>
#include <bit>
#include <initializer_list>

namespace octavo::ops::cuda::packed {
namespace {

/// Of the longest span that no group's end cuts.
int common_shift(const ColumnGroups& groups) {
  unsigned edges = 1U << whole_row_shift;
  for (const std::int32_t end : groups.ends) {
    if (end < groups.ends.back()) edges |= static_cast<unsigned>(end);
  }
  return std::countr_zero(edges);
}

Columns in_place(const ColumnGroups& groups) {
  Columns columns{.count = groups.ends.back(), .span_shift = common_shift(groups)};
  for (std::int64_t at = 0; at < columns.count; at += std::int64_t{1} << columns.span_shift) {
    columns.groups.push_back(
        static_cast<std::int32_t>(std::ranges::upper_bound(groups.ends, at) - groups.ends.begin()));
  }
  return columns;
}

/// The most that any expert needs.
int padded_count(std::span<const ColumnGroups> all, int span) {
  int most = 0;
  for (const ColumnGroups& groups : all) {
    int count = 0;
    for (int group = 0; group < std::ssize(groups.ends); ++group)
      count += round_up(groups.ends[group] - groups.begin_of(group), span);
    most = std::max(most, count);
  }
  return most;
}

Columns padded(std::span<const ColumnGroups> all, int span_shift) {
  const int span = 1 << span_shift;
  Columns columns{.count = padded_count(all, span), .span_shift = span_shift};
  columns.groups.resize(all.size() * columns.count / span);
  columns.codes.resize(all.size() * columns.count, -1);
  columns.inputs = columns.codes;
  for (std::size_t expert = 0; expert < all.size(); ++expert) {
    const ColumnGroups& groups = all[expert];
    std::size_t at = expert * columns.count;
    for (int group = 0; group < std::ssize(groups.ends); ++group, at = round_up(at, span)) {
      for (int code = groups.begin_of(group); code < groups.ends[group]; ++code, ++at) {
        columns.groups[at / span] = group;
        columns.codes[at] = code;
        columns.inputs[at] = groups.order.empty() ? code : groups.order[code];
      }
    }
  }
  return columns;
}

}  // namespace

Columns Columns::of(std::span<const ColumnGroups> all, Codec codec, bool has_zero_points) {
  const ColumnGroups& first = all.front();
  if (all.size() == 1 && first.order.empty() && 1 << common_shift(first) >= fragment_columns)
    return in_place(first);
  // Short spans need less padding, and long ones fewer records.
  const auto bytes = [&](int shift) {
    const Layout layout =
        Layout::of(codec, has_zero_points, strip_rows, padded_count(all, 1 << shift), shift);
    return layout.strip_code_bytes + layout.strip_record_bytes;
  };
  return padded(all, std::min({8, 7, 6, 5, 4}, [&](int a, int b) { return bytes(a) < bytes(b); }));
}

}  // namespace octavo::ops::cuda::packed
