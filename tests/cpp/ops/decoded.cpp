#include "ops/decoded.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/fixture.h"

namespace octavo::ops::testing {
namespace {

/// Checks a row's scales against the peaks of `values`.
void check_peaks(const Decoded& x, std::int64_t index, const float* values, double slack,
                 Mismatches& wrong) {
  if (x.rounding != Rounding::per_row && x.rounding != Rounding::per_group) return;
  for (std::int64_t begin = 0; begin < x.width; begin += x.span()) {
    const std::int64_t end = std::min(begin + x.span(), x.width);
    float peak = 0;
    for (std::int64_t i = begin; i < end; ++i) peak = std::max(peak, std::abs(values[i]));
    wrong.check(x.first_row + index, -1 - begin / x.span(), 448 * x.scale(index, begin), peak,
                (slack + 1e-6) * peak + 1e-15);
  }
}

}  // namespace

bool Decoded::has_nan(std::int64_t index) const {
  return std::any_of(row(index), row(index) + width, [](float x) { return std::isnan(x); });
}

double Decoded::dot(std::int64_t index, const std::vector<double>& weights) const {
  return std::inner_product(weights.begin(), weights.end(), row(index), 0.0);
}

double Decoded::saturate(std::int64_t index, std::int64_t column, double value) const {
  if (rounding == Rounding::none) return value;
  const double limit = 448 * scale(index, column);
  return std::clamp(value, -limit, limit);
}

void Decoded::check_rounding(std::int64_t index, const float* exact, double slack,
                             Mismatches& wrong) const {
  const double relative = rounding_error(dtype) + slack;
  for (std::int64_t i = 0; i < width; ++i) {
    wrong.check(first_row + index, i, row(index)[i], saturate(index, i, exact[i]),
                relative * std::abs(exact[i]) + scale(index, i) * 0x1p-10);
  }
  check_peaks(*this, index, exact, slack, wrong);
}

::testing::AssertionResult Decoded::is_rounding_of(const std::vector<float>& exact,
                                                   double slack) const {
  Mismatches wrong(concat("an operand with rounding ", name_of(rounding)));
#pragma omp parallel for if (rows * width > parallel_elements)
  for (std::int64_t i = 0; i < rows; ++i) check_rounding(i, &exact[i * width], slack, wrong);
  return wrong.are_none();
}

void Decoded::check_scales(std::int64_t index, Mismatches& wrong) const {
  check_peaks(*this, index, row(index), 0, wrong);
}

}  // namespace octavo::ops::testing
