#include "ops/narrow.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/codec.h"
#include "core/integer.h"
#include "core/random.h"

namespace octavo::ops {
namespace {

template <class T>
void write_as(T value, std::byte* target) {
  std::memcpy(target, &value, sizeof(T));
}

/// An e8m0 scale is rounded to the nearest exponent.
void write_scale(float scale, ScaleType type, std::byte* target) {
  switch (type) {
    case ScaleType::f32: return write_as(scale, target);
    case ScaleType::f16: return write_as(Float16::from(scale), target);
    case ScaleType::bf16: return write_as(BFloat16::from(scale), target);
    case ScaleType::e4m3: return write_as(E4M3::from(scale), target);
    case ScaleType::e8m0: *target = static_cast<std::byte>(127 + std::lround(std::log2(scale)));
  }
}

/// Of evenly drawn codes.
float deviation_of(Code code) {
  if (code == Code::e2m1) return 2.93F;
  return code == Code::int4 ? 4.61F : 73.9F;
}

}  // namespace

ColumnGroups ColumnGroups::in_order(int first, int count, int width) {
  ColumnGroups groups;
  for (std::int64_t end = width - first % width; end < count; end += width) {
    groups.ends.push_back(static_cast<std::int32_t>(end));
  }
  groups.ends.push_back(count);
  return groups;
}

NarrowRow NarrowFormat::row() const {
  NarrowRow parts{.scales = ceil_div(std::int64_t{columns()} * bits_of(code), 8)};
  parts.zero_points = parts.scales + std::int64_t{group_count()} * size_of(scale_type);
  parts.factor = parts.zero_points + (has_zero_points ? group_count() : 0);
  parts.bytes = parts.factor + (has_factor ? sizeof(float) : 0);
  return parts;
}

std::string_view NarrowFormat::name() const {
  if (code == Code::e2m1) return scale_type == ScaleType::e8m0 ? "mxfp4" : "nvfp4";
  return code == Code::int4 ? "int4" : "int8";
}

void NarrowFormat::widen(const std::byte* source, std::int64_t expert,
                         std::span<float> weights) const {
  const NarrowRow parts = row();
  const ColumnGroups& own = groups_of(expert);
  const float factor = has_factor ? read_as<float>(source + parts.factor, 0) : 1;
  for (int group = 0; group < group_count(); ++group) {
    const float scale = scale_at(source + parts.scales, scale_type, group) * factor;
    const int zero = has_zero_points ? code_at(source + parts.zero_points, 8, group) : middle();
    for (int i = own.begin_of(group); i < own.ends[group]; ++i) {
      const int bits = code_at(source, bits_of(code), i);
      const float value = code == Code::e2m1 ? e2m1_magnitudes[bits % 8] * (bits < 8 ? 1 : -1)
                                             : static_cast<float>(bits - zero);
      weights[own.order.empty() ? i : own.order[i]] = value * scale;
    }
  }
}

void NarrowFormat::draw(float deviation, std::uint64_t seed, std::int64_t index,
                        std::byte* target) const {
  const NarrowRow parts = row();
  const std::uint64_t own = random_bits(seed, index);
  std::int64_t at = 0;
  for (; at + 8 <= parts.scales; at += 8) write_as(random_bits(own, at), target + at);
  const std::uint64_t last = random_bits(own, at);
  std::memcpy(target + at, &last, parts.scales - at);
  // Integer codes lean to one side of zero. Scales of either sign keep the weights from doing so.
  const float step = deviation / deviation_of(code);
  std::byte scales[2][sizeof(float)];
  write_scale(has_factor ? 1 : step, scale_type, scales[1]);
  write_scale((code == Code::e2m1 ? 1 : -1) * (has_factor ? 1 : step), scale_type, scales[0]);
  const int size = size_of(scale_type);
  for (int group = 0; group < group_count(); ++group) {
    const std::uint64_t bits = random_bits(~own, group);
    std::copy_n(scales[bits % 2], size, target + parts.scales + group * size);
    if (has_zero_points) {
      target[parts.zero_points + group] = static_cast<std::byte>(middle() - bits / 2 % 2);
    }
  }
  if (has_factor) write_as(step, target + parts.factor);
}

}  // namespace octavo::ops
