// Writes stored rows in the form that codecs.cuh reads. No two rows share a byte, so a block packs
// one row alone.

#include "ops/cuda/packed/pack.h"

#include "ops/cuda/block.cuh"

namespace octavo::ops::cuda::packed {
namespace {

constexpr int threads = 128;

template <class T>
__device__ void write_as(T value, std::byte* elements, int index) {
  reinterpret_cast<T*>(elements)[index] = value;
}

/// FP4's scale, given between -2 and 2, without its sign. One below 2^-29 becomes 0.
__device__ std::uint8_t scale_byte(float scale) {
  const std::uint32_t byte = __half_as_ushort(__float2half_rn(fabsf(scale) * 0x1p15F)) >> 7;
  return static_cast<std::uint8_t>(byte < 8 ? 0 : byte);
}

class RowPacker {
 public:
  /// For the whole block.
  __device__ RowPacker(const StoredRows& rows, const PackTarget& target)
      : rows_(rows), target_(target) {
    if (layout_.codec == Codec::wide || layout_.codec == Codec::e4m3) return;
    // The row's factor takes the scales' size, so that any scales suit FP16. A lone integer scale
    // goes there whole, and is not rounded.
    float peak = 0;
    for (auto group = static_cast<int>(threadIdx.x); group < rows.groups; group += threads)
      peak = fmaxf(peak, fabsf(stored_scale(group)));
    peak = reduce_block(peak, Max{});
    if (peak == 0) return;
    unit_ = rows.groups == 1 && layout_.codec != Codec::e2m1 ? peak : ldexpf(1, ilogbf(peak));
  }

  __device__ void write_factor() const {
    float factor = unit_;
    if (rows_.factors.first != nullptr)
      factor *= scale_at(rows_.factors.of(blockIdx.x), ScaleType::f32, 0);
    if (layout_.codec == Codec::e2m1) factor /= 2;
    if (layout_.codec == Codec::e4m3 && target_.math == DType::f16) factor *= 256;
    target_.stack.factors[strip_ * strip_rows + entry_] = factor;
  }

  __device__ void write_record(int span) const {
    std::byte* record =
        target_.stack.records + strip_ * layout_.strip_record_bytes + span * layout_.record_bytes;
    const float scale = scale_of(span);
    if (layout_.codec == Codec::e4m3) return write_as(scale, record, entry_);
    if (layout_.codec == Codec::e2m1) return write_as(scale_byte(scale), record, entry_);
    write_as(static_cast<std::uint16_t>(pack_pair(target_.math, scale, 0)), record, entry_);
    if (!layout_.has_zero_points) return;
    record[strip_rows * scale_bytes(layout_.codec) + entry_] =
        rows_.zero_points.of(blockIdx.x)[target_.groups.of(expert_)[span]];
  }

  /// `lane` is one of the row's four.
  __device__ void write_word(int tile, int lane, int word) const {
    const int pairs = 16 / bits_of(layout_.codec);
    std::uint32_t bits = 0;
    for (int index = 0; index < pairs; ++index) {
      const int column = tile * tile_columns + pair_column(lane, word * pairs + index);
      bits |= encode(column, index) | encode(column + 1, index) << 16;
    }
    write_as(bits,
             target_.stack.codes + strip_ * layout_.strip_code_bytes +
                 tile * tile_bytes(layout_.codec) +
                 word_offset(layout_.codec, place_.side, 4 * place_.line + lane, word),
             0);
  }

 private:
  __device__ float stored_scale(int group) const {
    return scale_at(rows_.scales.of(blockIdx.x), rows_.scale_type, group);
  }

  __device__ float scale_of(int span) const {
    return stored_scale(target_.groups.of(expert_)[span]) / unit_;
  }

  /// A column's bits in its half of a word, as part of the `index`-th pair.
  __device__ std::uint32_t encode(int column, int index) const {
    if (column >= layout_.columns) return 0;
    const int at = target_.codes.entries == nullptr ? column : target_.codes.of(expert_)[column];
    if (at < 0) return 0;
    const std::byte* codes = rows_.codes.of(blockIdx.x);
    const int bits = bits_of(layout_.codec);
    if (bits == 16) return reinterpret_cast<const std::uint16_t*>(codes)[at];
    const auto code = static_cast<std::uint32_t>(code_at(codes, bits, at));
    if (layout_.codec != Codec::e2m1) return code << bits * index;
    const float scale = scale_of(column >> layout_.span_shift);
    if (scale_byte(scale) == 0) return 0;
    const E2m1Shifts shifts = e2m1_shifts(target_.math, index);
    const int bit = e2m1_bit(target_.math);
    return (code / 8 ^ (scale < 0 ? 1 : 0)) << (15 - shifts.sign) |
           (code & 4) << (bit - shifts.high) | (code & 3) << (bit - shifts.low);
  }

  const StoredRows& rows_;
  const PackTarget& target_;
  const Layout& layout_ = target_.stack.layout;
  const int expert_ = static_cast<int>((rows_.first + blockIdx.x) / target_.rows);
  const Place place_ =
      layout_.place_of(static_cast<int>((rows_.first + blockIdx.x) % target_.rows));
  const std::int64_t strip_ = target_.stack.stacked_strip(expert_, place_.strip);
  const int entry_ = 2 * place_.line + place_.side;
  float unit_ = 1;  ///< what the scales are divided by
};

__global__ void __launch_bounds__(threads) pack_kernel(const __grid_constant__ StoredRows rows,
                                                       const __grid_constant__ PackTarget target) {
  const Layout& layout = target.stack.layout;
  const RowPacker packer(rows, target);
  const auto first = static_cast<int>(threadIdx.x);
  if (first == 0) packer.write_factor();
  for (int span = first; layout.record_bytes > 0 && span < layout.spans(); span += threads)
    packer.write_record(span);
  const int words = bits_of(layout.codec) / 2;
  for (int i = first; i < layout.tiles() * 4 * words; i += threads)
    packer.write_word(i / words / 4, i / words % 4, i % words);
}

}  // namespace

void pack(const StoredRows& rows, const PackTarget& target, cudaStream_t stream) {
  pack_kernel<<<static_cast<unsigned>(rows.count), threads, 0, stream>>>(rows, target);
}

}  // namespace octavo::ops::cuda::packed
