#include "octavo/tensor.h"

#include <gmock/gmock.h>

#include <array>

#include "core/check.h"

namespace octavo {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Tensor : public testing::Test {
 protected:
  std::array<float, 24> data = {};
  TensorView view = TensorView::dense(data.data(), DType::f32, Device::cpu(), {2, 3, 4});
};

TEST_F(Tensor, ViewsKeepAddressingTheSameElements) {
  const TensorView column = view.transpose(1, 2).select(0, 1).slice(0, 2, 2);
  EXPECT_EQ(column.data, &data[14]);
  EXPECT_THAT(column.shape, ElementsAre(2, 3, 0, 0, 0));
  EXPECT_THAT(column.strides, ElementsAre(1, 4, 0, 0, 0));
  EXPECT_THAT(view.split_last(2).strides, ElementsAre(12, 4, 2, 1, 0));
}

TEST_F(Tensor, ErrorsShowTheView) {
  EXPECT_THAT([&] { view.slice(1, 2, 2); },
              ThrowsMessage<InvalidArgument>(
                  HasSubstr("[2, 4) is outside axis 1 of float32[2, 3, 4] on cpu")));
  EXPECT_THROW(view.transpose(0, 3), InvalidArgument);
  EXPECT_THROW(view.split_last(3), InvalidArgument);
}

TEST(DTypeNames, ParseBackOrAreRefused) {
  EXPECT_EQ(parse_dtype(concat(DType::e5m2)), DType::e5m2);
  EXPECT_THAT([] { parse_dtype("fp4"); }, ThrowsMessage<InvalidArgument>(HasSubstr("'fp4'")));
}

}  // namespace
}  // namespace octavo
