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
  for (const ColumnGroups& groups : format.groups) {
    depth = std::max(depth, std::ssize(pad_groups(groups).sources));
  }
  const NarrowRow row = format.row();
  return {.rows = panel_rows,
          .depth = depth,
          .bytes = panel_rows * (depth * bits_of(format.code) / 8 + row.bytes - row.scales),
          .input_sums = format.has_zero_points ? format.group_count() : 0};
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

/// Moves the nibbles 0, 2, 4 and 6 to the low half, and the rest to the high half.
std::uint32_t separate_nibbles(std::uint32_t word) {
  const auto gather = [](std::uint32_t spread) {
    spread = (spread | spread >> 4) & 0x00ff00ff;
    return (spread | spread >> 8) & 0xffff;
  };
  return gather(word & 0x0f0f0f0f) | gather(word >> 4 & 0x0f0f0f0f) << 16;
}

std::uint32_t held_word(std::uint32_t word, Code code) {
  if (code == Code::int8) return word ^ 0x80808080;
  return separate_nibbles(code == Code::int4 ? word ^ 0x88888888 : word);
}

}  // namespace

NarrowMatrix::NarrowMatrix(WeightArena& arena, const MatrixShape& shape, const NarrowFormat& format)
    : PanelMatrix(arena, shape, elements_of(format.code), panel_of(format)),
      kind_(format.name()),
      scale_type_(format.scale_type),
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
    if (has_zero_points()) {
      const int zero_point = code_at(source + parts.zero_points, 8, group);
      const auto centred = static_cast<std::int8_t>(zero_point - format.middle());
      put(&centred, 1);
    }
    const int begin = groups.begin_of(group);
    const int end = groups.ends[group];
    for (int i = begin; i < begin + round_up(end - begin, step_columns); i += 32 / bits) {
      const std::uint32_t word = held_word(word_at(source, bits, i, end), format.code);
      put(&word, word_bytes);
    }
  }
}

}  // namespace octavo::ops::cpu
