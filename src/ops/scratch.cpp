#include "ops/scratch.h"

#include "core/check.h"

namespace octavo::ops {
namespace {

constexpr std::int64_t alignment = 256;

/// The floats that each row's scales take.
std::int64_t scales_in_row(Rounding rounding, std::int64_t width) {
  if (rounding == Rounding::per_group) return ceil_div(width, group_columns);
  return rounding == Rounding::per_row ? 1 : 0;
}

}  // namespace

ScratchNeed ScratchNeed::of_tensor(DType dtype, std::int64_t rows, std::int64_t width) {
  const std::int64_t bytes = round_up(rows, row_multiple) * width * size_of(dtype);
  return {.kept = static_cast<std::size_t>(round_up(bytes, alignment))};
}

ScratchNeed ScratchNeed::of_operand(InputFormat format, DType plain, std::int64_t rows,
                                    std::int64_t width) {
  if (format.rounding == Rounding::none) return of_tensor(plain, rows, width);
  return of_tensor(DType::e4m3, rows, width) +
         of_tensor(plain, rows, format.keeps_plain ? width : 0) +
         of_tensor(DType::f32, rows, scales_in_row(format.rounding, width));
}

Scratch::Scratch(Device device, DType plain, void* kept, void* temporary, ScratchNeed room)
    : device_(device),
      plain_(plain),
      kept_(static_cast<std::byte*>(kept)),
      temporary_(temporary),
      room_(room) {}

TensorView Scratch::tensor(DType dtype, std::int64_t rows, std::int64_t width) {
  const std::size_t start = used_;
  used_ += ScratchNeed::of_tensor(dtype, rows, width).kept;
  require<Error>(used_ <= room_.kept, "ops: the scratch has ", room_.kept, " bytes, but ", used_,
                 " are needed");
  return TensorView::dense(kept_ + start, dtype, device_, {rows, width});
}

Operand Scratch::operand(InputFormat format, std::int64_t rows, std::int64_t width) {
  if (format.rounding == Rounding::none) return {plain(rows, width)};
  Operand operand{tensor(DType::e4m3, rows, width), format};
  if (const std::int64_t scales = scales_in_row(format.rounding, width)) {
    operand.scales = tensor(DType::f32, rows, scales).as<float>();
  }
  if (format.keeps_plain) operand.plain = plain(rows, width);
  return operand;
}

TensorView Scratch::temporary(DType dtype, std::int64_t rows, std::int64_t width) const {
  const std::size_t bytes = ScratchNeed::of_tensor(dtype, rows, width).kept;
  require<Error>(bytes <= room_.temporary, "ops: the scratch has ", room_.temporary,
                 " temporary bytes, but ", bytes, " are needed");
  return TensorView::dense(temporary_, dtype, device_, {rows, width});
}

}  // namespace octavo::ops
