// From a checkpoint's tensors to one rank's share of a matrix.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <numeric>

#include "engine/ranks.h"
#include "engine/tiny_model.h"
#include "model/file.h"
#include "model/stored_matrix.h"

namespace octavo::engine {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<float> count_from_one(std::int64_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), 1.0F);
  return values;
}

/// An e4m3 tensor, whose scales count from 1.
class Fp8Tensor {
 public:
  Fp8Tensor(const model::Shape& shape, const model::Shape& scales) {
    const auto elements = [](const model::Shape& sizes) {
      return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies{});
    };
    tiny_.store("a", std::vector<E4M3>(elements(shape)), shape);
    tiny_.store("scales", count_from_one(elements(scales)), scales);
    spec_ = {.tensors = {{.values = "a", .scales = "scales"}}, .is_stacked = shape.size() == 3};
  }

  ops::WeightFormat format(const model::Layout& layout) const {
    return model::StoredMatrix(tiny_.checkpoint, spec_, layout).fp8_format();
  }

 private:
  TinyModel tiny_;
  model::WeightSpec spec_;
};

TEST(Weights, AShareOfABlockScaledMatrixTakesItsOwnScales) {
  const Fp8Tensor tensor({200, 300}, {2, 3});
  const auto share = [&](model::Range columns) {
    return tensor.format({.sections = {{200, {127, 2}}}, .columns = 300, .column_share = columns});
  };
  EXPECT_THAT(share({128, 172}).scales, ElementsAre(2, 3, 5, 6));
  EXPECT_EQ(share({128, 172}).block_rows, 1);
  const model::Range inside = {150, 150};
  EXPECT_THAT([&] { share(inside); },
              ThrowsMessage<InvalidArgument>(HasSubstr("a starts at column 150")));
}

TEST(Weights, WholeBlocksOfAStackKeepOneScaleEach) {
  const model::Section half{.rows = 256, .share = {128, 128}};
  const ops::WeightFormat format =
      Fp8Tensor({2, 512, 128}, {2, 4, 1})
          .format({.sections = {half, half}, .columns = 128, .experts = 2});
  EXPECT_EQ(format.block_rows, 128);
  EXPECT_THAT(format.scales, ElementsAre(2, 4, 6, 8));
}

TEST(Weights, AStackMayHaveOneScaleInAllOrForEachExpertOrHalfOrRow) {
  const auto scales = [](const model::Shape& shape) {
    const model::Section half{.rows = 2, .share = {1, 1}};
    return Fp8Tensor({3, 4, 8}, shape)
        .format({.sections = {half, half}, .columns = 8, .experts = 3})
        .scales;
  };
  EXPECT_THAT(scales({}), ElementsAre(1, 1, 1, 1, 1, 1));
  EXPECT_THAT(scales({3}), ElementsAre(1, 1, 2, 2, 3, 3));
  EXPECT_THAT(scales({3, 2, 1}), ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_THAT(scales({3, 4, 1}), ElementsAre(2, 4, 6, 8, 10, 12));
  EXPECT_THAT([&] { scales({4}); }, ThrowsMessage<InvalidArgument>(HasSubstr("[3, 4, 1]")));
}

TEST(Weights, RowsAreReadInTheirSectionsOrderFromAnyPlace) {
  TinyModel tiny;
  tiny.store("a", count_from_one(20), {10, 2});
  const std::vector<int> order = {0, 2, 1, 3};
  const model::WeightSpec spec{.tensors = {{"a"}}};
  const model::Layout layout{.sections = {{.rows = 8, .share = {4, 4}, .order = order}, {2}},
                             .columns = 2,
                             .column_share = {1, 1}};
  std::vector<float> column(5);
  model::StoredMatrix(tiny.checkpoint, spec, layout).read(1, 5, DType::f32, column.data());
  EXPECT_THAT(column, ElementsAre(14, 12, 16, 18, 20));
}

TEST(Weights, ABadTensorIsNamed) {
  const std::string name = "2.k";
  const auto expect_refusal = [&](auto spoil, const char* cause) {
    TinyModel tiny;
    spoil(tiny.checkpoint);
    EXPECT_THAT([&] { model::survey_weights(tiny.spec, {}, &tiny.checkpoint); },
                ThrowsMessage<InvalidArgument>(AllOf(HasSubstr(name), HasSubstr(cause))));
  };
  expect_refusal([&](auto& all) { all.erase(name); }, "has no tensor");
  expect_refusal([&](auto& all) { all[name].shape = {32, 128}; }, "calls for [64, 64]");
  expect_refusal([&](auto& all) { all[name].dtype = "int8"; }, "is int8");
  expect_refusal([&](auto& all) { all[name].dtype = "fp8_e4m3"; }, "is fp8_e4m3");
}

TEST(Weights, AFileThatIsTruncatedInMidLoadIsNamed) {
  TinyModel tiny;
  const std::string path = testing::TempDir() + "octavo-weights-" + std::to_string(getpid());
  const std::span bytes = tiny.bytes("2.down");
  std::ofstream(path).write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  tiny.checkpoint["2.down"].storage = std::make_shared<model::File>(path);
  int matrices = 0;
  const auto truncate = [&] {
    if (++matrices == 5) std::filesystem::resize_file(path, 100);
    return true;
  };
  EXPECT_THAT([&] { Ranks(tiny.spec, tiny_config(Device::cpu()), &tiny.checkpoint, truncate); },
              ThrowsMessage<InvalidArgument>(HasSubstr(path + " changed while")));
  std::filesystem::remove(path);
}

}  // namespace
}  // namespace octavo::engine
