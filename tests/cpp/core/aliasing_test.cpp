#include "core/aliasing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <random>
#include <set>

namespace octavo {
namespace {

std::multiset<const float*> addresses(const TensorView& view) {
  std::multiset<const float*> all;
  for (int i = 0; i < view.elements(); ++i) {
    const float* address = view.as<float>();
    for (std::int64_t axis = 0, rest = i; axis < view.rank; rest /= view.shape[axis++]) {
      address += rest % view.shape[axis] * view.strides[axis];
    }
    all.insert(address);
  }
  return all;
}

bool share_an_address(const TensorView& a, const TensorView& b) {
  const auto theirs = addresses(b);
  return std::ranges::any_of(addresses(a), [&](const float* own) { return theirs.contains(own); });
}

TEST(Aliasing, SlicesOfOneBufferOverlapExactlyWhenTheyShareAnAddress) {
  std::array<float, 120> buffer = {};
  const TensorView whole = TensorView::dense(buffer.data(), DType::f32, Device::cpu(), {4, 5, 6});
  std::mt19937 random(0);
  const auto draw = [&] {
    TensorView view = whole;
    for (int axis = 0; axis < 3; ++axis) {
      const auto begin = static_cast<std::int64_t>(random() % whole.shape[axis]);
      view = view.slice(axis, begin, 1 + static_cast<int>(random() % (whole.shape[axis] - begin)));
    }
    return view.transpose(0, static_cast<int>(random() % 3));
  };
  for (int trial = 0; trial < 2000; ++trial) {
    const TensorView a = draw();
    const TensorView b = draw();
    ASSERT_EQ(overlap(a, b), share_an_address(a, b)) << a << " and " << b << ", trial " << trial;
    ASSERT_FALSE(overlaps_itself(a));
  }
}

TEST(Aliasing, RepeatedAndSlidingRowsOverlapThemselves) {
  std::array<float, 12> buffer = {};
  TensorView view = TensorView::dense(buffer.data() + 4, DType::f32, Device::cpu(), {2, 4});
  for (const std::int64_t stride : {-4, -3, 0, 3, 4}) {
    view.strides[0] = stride;
    EXPECT_EQ(overlaps_itself(view), std::abs(stride) < 4) << stride;
  }
}

}  // namespace
}  // namespace octavo
