#pragma once

// From a lane's packed words to pairs of 16-bit weights, by shifts and masks. The first code of a
// pair lies in a word's low half and the second in its high half, so one instruction serves both.
//
// Each codec has a `Scale`, which `scale_of` reads from a record, and `decode`, which gives the
// `index`-th pair of a word. It reads a record for each `scale_columns` columns.

#include <type_traits>

#include "ops/cuda/block.cuh"
#include "ops/cuda/packed/layout.h"

namespace octavo::ops::cuda::packed {

/// Two BF16 or FP16 numbers.
template <DType Math>
using Pair = std::conditional_t<Math == DType::bf16, __nv_bfloat162, __half2>;

/// (word & mask) | others in one instruction; with two constants, the compiler would take two.
__device__ __forceinline__ std::uint32_t mask_into(std::uint32_t word, std::uint32_t mask,
                                                   std::uint32_t others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(others));
  return word;
}

/// One of the two, twice. An instruction that takes it needs none to make it.
template <class Numbers>
__device__ __forceinline__ Numbers repeat(Numbers sides, int side) {
  return side == 0 ? Numbers(sides.x, sides.x) : Numbers(sides.y, sides.y);
}

template <class T>
__device__ __forceinline__ T line_of(const std::byte* record, int line) {
  return reinterpret_cast<const T*>(record)[line];
}

template <Codec Kind, DType Math, int ScaleColumns>
struct CodecBase {
  static constexpr Codec kind = Kind;
  static constexpr DType math = Math;
  static constexpr int scale_columns = ScaleColumns;
  /// Whether `decode` leaves the scale to be applied to the sums.
  static constexpr bool scales_sums = false;
};

template <DType Math>
struct Wide : CodecBase<Codec::wide, Math, tile_columns> {
  struct Scale {};

  __device__ __forceinline__ static Scale scale_of(const Layout&, const std::byte*, int) {
    return {};
  }

  __device__ __forceinline__ static Pair<Math> decode(std::uint32_t word, int, Scale, int) {
    return bits_as<Pair<Math>>(word);
  }
};

/// Scales are float32, so nothing is rounded. A row's only scale is in its factor. In FP16, codes
/// come out 256 times too small, which the factor undoes too. Loading has refused the NaN code.
template <DType Math, bool HasGroups>
struct E4m3 : CodecBase<Codec::e4m3, Math, tile_columns> {
  static constexpr bool scales_sums = HasGroups;
  using Scale = float2;

  __device__ __forceinline__ static Scale scale_of(const Layout&, const std::byte* record,
                                                   int line) {
    return line_of<float2>(record, line);
  }

  __device__ __forceinline__ static Pair<Math> decode(std::uint32_t word, int index, Scale, int) {
    std::uint32_t codes;  // each in 16 bits, with its sign repeated
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(codes) : "r"(word), "r"(index == 0 ? 0xa280 : 0xb391));
    if constexpr (Math == DType::f16) {
      return bits_as<__half2>(codes << 7 & 0xbf80bf80);
    } else {
      return __hmul2(bits_as<__nv_bfloat162>(codes << 4 & 0x87f087f0),
                     __float2bfloat162_rn(0x1p120F));
    }
  }
};

/// A half's low byte, read as a 16-bit number, is that many times the smallest subnormal one. So a
/// mask makes a number of a code, 16 times larger for a byte's high nibble. Scales are of type
/// `Math` and large enough to undo that (see `integer_scale_exponent`), and each weight is rounded
/// once.
///
/// If it `IsSymmetric`, the zero point is a power of two. Its product with the scale is then exact,
/// and one fused instruction does the rest.
template <Codec Kind, DType Math, int ScaleColumns, bool IsSymmetric = false>
struct Integer : CodecBase<Kind, Math, ScaleColumns> {
  static constexpr int bits = bits_of(Kind);
  static constexpr std::uint32_t middle = 0x10001 << (bits - 1);

  /// For a byte's low nibble, or all of it, and for its high one.
  struct Scale {
    Pair<Math> scales[2];
    Pair<Math> zeros[2];  ///< if it `IsSymmetric`, the weight of the code 0
  };

  __device__ __forceinline__ static Scale scale_of(const Layout& layout, const std::byte* record,
                                                   int line) {
    const auto pair = [](std::uint32_t word) { return bits_as<Pair<Math>>(word); };
    const Pair<Math> scales = pair(line_of<std::uint32_t>(record, line));
    constexpr std::uint32_t sixteenth = Math == DType::f16 ? 0x2c002c00 : 0x3d803d80;
    const Pair<Math> smaller = __hmul2(scales, pair(sixteenth));
    if constexpr (IsSymmetric) {
      const Pair<Math> least = __hmul2(scales, pair(middle | 0x80008000));
      return {{scales, smaller}, {least, least}};
    } else {
      // Without zero points it reads the scales again and ignores them, which needs no branch.
      const int offset = layout.has_zero_points ? strip_rows * scale_bytes(Kind) : 0;
      const std::uint32_t zeros = __byte_perm(line_of<std::uint16_t>(record + offset, line), middle,
                                              layout.has_zero_points ? 0x5150 : 0x5454);
      return {{scales, smaller}, {pair(zeros), pair(zeros << 4)}};
    }
  }

  __device__ __forceinline__ static Pair<Math> decode(std::uint32_t word, int index,
                                                      const Scale& scale, int side) {
    const int nibble = bits * index / 4 % 2;
    constexpr std::uint32_t mask = ((1 << bits) - 1) * 0x10001;
    const auto codes = bits_as<Pair<Math>>(word >> bits * index / 8 * 8 & mask << 4 * nibble);
    const Pair<Math> scales = repeat(scale.scales[nibble], side);
    const Pair<Math> zeros = repeat(scale.zeros[nibble], side);
    return IsSymmetric ? __hfma2(codes, scales, zeros) : __hmul2(__hsub2(codes, zeros), scales);
  }
};

/// A magnitude moves to the bottom of the exponent, where 0.5 is a subnormal number as it is in
/// FP4. A scale is a byte of an FP16 number, from its exponent on, and is large enough to undo
/// that. So a weight is exact, and twice the code × (scale / 2^15).
template <DType Math, int ScaleColumns>
struct E2m1 : CodecBase<Codec::e2m1, Math, ScaleColumns> {
  using Scale = Pair<Math>;

  __device__ __forceinline__ static Scale scale_of(const Layout&, const std::byte* record,
                                                   int line) {
    const std::uint32_t bytes = __byte_perm(line_of<std::uint16_t>(record, line), 0, 0x4140);
    constexpr std::uint32_t rebias = (254 - 30) * 0x800080;  // 2^15 becomes 2^127
    return bits_as<Scale>(Math == DType::f16 ? bytes << 7 : (bytes << 4) + rebias);
  }

  __device__ __forceinline__ static Pair<Math> decode(std::uint32_t word, int index, Scale scale,
                                                      int side) {
    // Bits that move equally far take one shift and one mask between them.
    const E2m1Shifts shifts = e2m1_shifts(Math, index);
    const auto moved = [&](int distance) {
      return distance < 0 ? word >> -distance : word << distance;
    };
    constexpr std::uint32_t low = 0x30003 << e2m1_bit(Math);
    constexpr std::uint32_t high = 0x40004 << e2m1_bit(Math);
    constexpr std::uint32_t sign = 0x80008000;
    const bool is_whole = shifts.high == shifts.low;
    std::uint32_t codes =
        moved(shifts.low) & (low | (is_whole ? high : 0) | (shifts.sign == shifts.low ? sign : 0));
    if (!is_whole) codes = mask_into(moved(shifts.high), high, codes);
    if (shifts.sign != shifts.low) codes = mask_into(moved(shifts.sign), sign, codes);
    return __hmul2(bits_as<Pair<Math>>(codes), repeat(scale, side));
  }
};

/// What a lane reads to decode a tile, in shared or global memory.
template <class C>
struct TileReader {
  const Layout& layout;
  const std::byte* codes;    ///< of the tile
  const std::byte* records;  ///< from that of some column on
  int column;                ///< the tile's first, counted from that one
  int lane;

  __device__ __forceinline__ typename C::Scale scale(int pair) const {
    const int first = column + 8 * pair / C::scale_columns * C::scale_columns;
    return C::scale_of(layout, records + (first >> layout.span_shift) * layout.record_bytes,
                       lane / 4);
  }

  __device__ __forceinline__ void decode(int side, std::uint32_t (&pairs)[tile_pairs]) const {
    constexpr int count = bits_of(C::kind) / 2;
    using Read = std::conditional_t<count == 2, uint2, uint4>;
    std::uint32_t words[count];
#pragma unroll
    for (int word = 0; word < count; word += 4) {
      const auto read =
          *reinterpret_cast<const Read*>(codes + word_offset(C::kind, side, lane, word));
      memcpy(words + word, &read, sizeof(read));
    }
    constexpr int in_word = tile_pairs / count;
#pragma unroll
    for (int pair = 0; pair < tile_pairs; ++pair) {
      pairs[pair] = bits_as<std::uint32_t>(
          C::decode(words[pair / in_word], pair % in_word, scale(pair), side));
    }
  }

  __device__ __forceinline__ void decode(Fragment (&fragments)[tile_fragments]) const {
    std::uint32_t sides[2][tile_pairs];
    decode(0, sides[0]);
    decode(1, sides[1]);
#pragma unroll
    for (int i = 0; i < tile_fragments; ++i)
      fragments[i] = {{sides[0][2 * i], sides[1][2 * i], sides[0][2 * i + 1], sides[1][2 * i + 1]}};
  }
};

/// Calls `function` with an object of the layout's codec.
template <DType Math, class Function>
void with_codec(const Layout& layout, Function function) {
  const int span = 1 << layout.span_shift;
  switch (layout.codec) {
    case Codec::wide: return function(Wide<Math>{});
    case Codec::e4m3:
      return layout.spans() > 1 ? function(E4m3<Math, true>{}) : function(E4m3<Math, false>{});
    case Codec::int8: return function(Integer<Codec::int8, Math, 16>{});
    case Codec::int4:
      if (span < 64) return function(Integer<Codec::int4, Math, 16>{});
      if (layout.has_zero_points) return function(Integer<Codec::int4, Math, 64>{});
      return function(Integer<Codec::int4, Math, 64, true>{});
    case Codec::e2m1: return span < 32 ? function(E2m1<Math, 16>{}) : function(E2m1<Math, 32>{});
  }
}

}  // namespace octavo::ops::cuda::packed
