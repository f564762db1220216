#include "ops/cpu/narrow_matrix.h"

#include <algorithm>
#include <cstring>

namespace octavo::ops::cpu {
namespace {

constexpr int panel_rows = NarrowMatrix::panel_rows;
constexpr int step_columns = NarrowMatrix::step_columns;
constexpr int word_bytes = sizeof(std::uint32_t);

NarrowMatrix::Columns pad_groups(const ColumnGroups& groups) {
  NarrowMatrix::Columns columns;
  for (int group = 0; group < std::ssize(groups.ends); ++group) {
    const int begin = groups.begin_of(group);
    columns.group_steps.push_back(ceil_div(groups.ends[group] - begin, step_columns));
    for (int i = begin; i < groups.ends[group]; ++i) {
      columns.sources.push_back(groups.order.empty() ? i : groups.order[i]);
    }
    columns.sources.resize(round_up(columns.sources.size(), step_columns), -1);
  }
  if (groups.order.empty() && std::ssize(columns.sources) == groups.ends.back()) {
    columns.sources = std::vector<std::int32_t>();
  }
  return columns;
}

PanelShape panel_of(const NarrowFormat& format) {
  std::int64_t depth = format.columns();
  std::int64_t most_runs = 0;
  for (const ColumnGroups& groups : format.groups) {
    const NarrowMatrix::Columns columns = pad_groups(groups);
    std::int64_t runs = 0;
    for (const int steps : columns.group_steps) runs += ceil_div(steps, NarrowMatrix::run_steps);
    most_runs = std::max(most_runs, runs);
    depth = std::max(depth, std::ssize(columns.sources));
  }
  const NarrowRow row = format.row();
  return {.rows = panel_rows,
          .depth = depth,
          .bytes = panel_rows * (depth * bits_of(format.code) / 8 + row.bytes - row.scales),
          .input_notes = most_runs * std::int64_t{sizeof(NarrowMatrix::RunNote)}};
}

Elements elements_of(Code code) {
  if (code == Code::e2m1) return Elements::e2m1;
  return code == Code::int4 ? Elements::int4 : Elements::int8;
}

/// The codes from `first` on that fill a word, with zeros for those from `end` on.
std::uint32_t word_at(const std::byte* codes, int bits, int first, int end) {
  const int count = std::min(32 / bits, end - first);
  std::uint32_t word = 0;
  if (count == 32 / bits && first * bits % 8 == 0) {
    std::memcpy(&word, codes + first * bits / 8, word_bytes);
    return word;
  }
  for (int i = 0; i < count; ++i) {
    word |= static_cast<std::uint32_t>(code_at(codes, bits, first + i)) << (i * bits);
  }
  return word;
}

/// Moves the even codes to the low half, and the odd ones to the high half.
std::uint32_t separate_codes(std::uint32_t word, int bits) {
  const auto swap_middles = [&](std::uint32_t lower, int distance) {
    const std::uint32_t changes = (word ^ word >> distance) & lower;
    word ^= changes | changes << distance;
  };
  if (bits == 4) swap_middles(0x00f000f0, 4);
  swap_middles(0x0000ff00, 8);
  return word;
}

}  // namespace

NarrowMatrix::NarrowMatrix(WeightArena& arena, const MatrixShape& shape, const NarrowFormat& format)
    : PanelMatrix(arena, shape, elements_of(format.code), panel_of(format)),
      kind_(format.name()),
      scale_type_(format.scale_type),
      has_zero_points_(format.has_zero_points),
      has_factors_(format.has_factor) {
  for (const ColumnGroups& groups : format.groups) columns_.push_back(pad_groups(groups));
}

std::size_t NarrowMatrix::bytes() const {
  std::size_t indices = 0;
  for (const Columns& each : columns_) indices += each.group_steps.size() + each.sources.size();
  return PanelMatrix::bytes() + indices * sizeof(std::int32_t);
}

void NarrowMatrix::write_row(std::int64_t row, const std::byte* source,
                             const NarrowFormat& format) {
  const std::int64_t padded = padded_row(row);
  std::byte* next = memory() + padded / panel_rows * panel_bytes();
  const auto put = [&, lane = padded % panel_rows](const void* element, int bytes) {
    std::memcpy(next + lane * bytes, element, bytes);
    next += panel_rows * bytes;
  };
  const NarrowRow parts = format.row();
  const ColumnGroups& groups = format.groups_of(row / shape().rows);
  const int bits = bits_of(format.code);
  if (has_factors_) put(source + parts.factor, sizeof(float));
  for (int group = 0; group < format.group_count(); ++group) {
    put(source + parts.scales + group * size_of(scale_type_), size_of(scale_type_));
    if (has_zero_points_) put(source + parts.zero_points + group, 1);
    const int begin = groups.begin_of(group);
    const int end = groups.ends[group];
    for (int i = begin; i < begin + round_up(end - begin, step_columns); i += 32 / bits) {
      const std::uint32_t word = separate_codes(word_at(source, bits, i, end), bits);
      put(&word, word_bytes);
    }
  }
}

}  // namespace octavo::ops::cpu
