// GEMMs with weights of 4 and 8 bits, against sums in double precision.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/codec.h"
#include "core/random.h"
#include "ops/gemm_checks.h"

namespace octavo::ops::testing {
namespace {

constexpr int outputs = 75;  // a panel and a bit

/// The columns in a random order, in groups of these ends.
ColumnGroups shuffled(std::vector<std::int32_t> ends) {
  const int columns = ends.back();
  ColumnGroups groups{.ends = std::move(ends), .order = std::vector<std::int32_t>(columns)};
  std::iota(groups.order.begin(), groups.order.end(), 0);
  std::ranges::sort(groups.order, {}, [](int column) { return random_bits(1, column); });
  return groups;
}

std::vector<NarrowFormat> formats_of(int columns) {
  std::vector<NarrowFormat> formats;
  for (const ColumnGroups& groups :
       {ColumnGroups::in_order(0, 192, 64), ColumnGroups::in_order(5, columns, 16),
        ColumnGroups::in_order(32, columns, 96), ColumnGroups::in_order(0, columns, columns),
        shuffled({0, 37, 37, 38, 150, columns})}) {
    formats.push_back({Code::int4, ScaleType::f16, false, false, {groups}});
    formats.push_back({Code::int4, ScaleType::bf16, true, false, {groups}});
    formats.push_back({Code::int8, ScaleType::f32, false, false, {groups}});
    formats.push_back({Code::int8, ScaleType::f16, true, false, {groups}});
    formats.push_back({Code::e2m1, ScaleType::e8m0, false, false, {groups}});
    formats.push_back({Code::e2m1, ScaleType::e4m3, false, true, {groups}});
  }
  return formats;
}

std::string describe(const NarrowFormat& format) {
  return concat(format.name(), format.has_zero_points ? " with zero points" : "", " in ",
                format.group_count(), " groups");
}

template <class T>
void append(std::vector<std::byte>& bytes, T value) {
  bytes.resize(bytes.size() + sizeof(T));
  std::memcpy(&bytes[bytes.size() - sizeof(T)], &value, sizeof(T));
}

/// Random rows as a source gives them, and the weights that they stand for.
struct Rows {
  explicit Rows(const NarrowFormat& format) : weights(outputs * format.columns()) {
    for (int row = 0; row < outputs; ++row) add_row(format, row);
  }

  std::vector<std::byte> bytes;
  std::vector<double> weights;

 private:
  /// Appends a scale between 1/16 and 2, and returns it.
  double add_scale(ScaleType type, std::uint64_t bits) {
    const int exponent = -static_cast<int>(bits % 5);
    if (type == ScaleType::e8m0) {
      append(bytes, static_cast<std::uint8_t>(127 + exponent));
      return std::ldexp(1, exponent);
    }
    const float scale = std::ldexp(bits / 5 % 2 == 0 ? 1.25F : -1.625F, exponent);
    if (type == ScaleType::f32) append(bytes, scale);
    if (type == ScaleType::f16) append(bytes, Float16::from(scale));
    if (type == ScaleType::bf16) append(bytes, BFloat16::from(scale));
    if (type == ScaleType::e4m3) append(bytes, E4M3::from(scale));
    return scale;
  }

  void add_row(const NarrowFormat& format, int row) {
    constexpr double fp4[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
    const ColumnGroups& groups = format.groups.front();
    const int levels = format.code == Code::int8 ? 256 : 16;
    const auto code = [&](int i) { return static_cast<int>(random_bits(row, i) % levels); };
    for (int i = 0; i < format.columns(); i += levels == 16 ? 2 : 1) {
      append(bytes, static_cast<std::uint8_t>(levels == 16 ? code(i) + 16 * code(i + 1) : code(i)));
    }
    const float factor = format.has_factor ? 0.3F + 0.01F * row : 1;
    const auto zero = [&](int group) { return format.has_zero_points ? code(~group) : levels / 2; };
    for (int group = 0, i = 0; group < format.group_count(); ++group) {
      const double scale = add_scale(format.scale_type, random_bits(~row, group)) * factor;
      for (; i < groups.ends[group]; ++i) {
        weights[row * format.columns() + (groups.order.empty() ? i : groups.order[i])] =
            scale * (format.code == Code::e2m1 ? fp4[code(i)] : code(i) - zero(group));
      }
    }
    for (int group = 0; format.has_zero_points && group < format.group_count(); ++group) {
      append(bytes, static_cast<std::uint8_t>(zero(group)));
    }
    if (format.has_factor) append(bytes, factor);
  }
};

class Narrow : public GemmTest {
 protected:
  std::vector<NarrowFormat> all_formats() const { return formats_of(on_cpu() ? 203 : 200); }

  std::unique_ptr<Matrix> load(const NarrowFormat& format, const Rows& rows) {
    const std::int64_t row_bytes = std::ssize(rows.bytes) / outputs;
    const auto read_rows = [&](std::int64_t first, std::int64_t count, void* target) {
      std::memcpy(target, &rows.bytes[first * row_bytes], count * row_bytes);
    };
    return maker->load({outputs, format.columns()}, {.narrow = format}, {.read = read_rows});
  }

  /// x × weightsᵀ, `chunk` rows at a time.
  std::vector<float> in_chunks(Ops& with, const std::vector<float>& x, const Matrix& weights,
                               int chunk) {
    const Case scope(*this, concat("chunks of ", chunk));
    const std::int64_t rows = std::ssize(x) / weights.shape().columns;
    const TensorView input = activations(x, rows, weights.shape().columns);
    std::vector<float> out;
    for (std::int64_t first = 0; first < rows; first += chunk) {
      Scratch& scratch = scratch_for(with.linear_need(weights, chunk));
      const TensorView part = input.slice(0, first, std::min<std::int64_t>(chunk, rows - first));
      std::ranges::copy(read(with.settle(with.linear({part}, weights, {}, scratch))),
                        std::back_inserter(out));
    }
    return out;
  }
};

TEST_P(Narrow, EveryFormatGivesTheProductOfItsWeights) {
  constexpr int tokens = 13;
  for (const NarrowFormat& format : all_formats()) {
    SCOPED_TRACE(describe(format));
    const int width = format.columns();
    const Rows rows(format);
    const std::vector<float> x = random_values(tokens * width, activation_dtype(), 1);
    std::vector<double> expected;
    for (int i = 0; i < tokens * outputs; ++i) {
      const double* weights = &rows.weights[i % outputs * width];
      expected.push_back(
          std::inner_product(weights, weights + width, &x[i / outputs * width], 0.0));
    }
    // The CPU moves an input by 1/65534 of the largest at most, which is under 3.5. A GPU rounds
    // the sum, and each integer weight; these scales are exact.
    const double relative = on_cpu() ? 0 : rounding_error(activation_dtype());
    const std::vector<float> found = in_chunks(*ops, x, *load(format, rows), tokens);
    for (int i = 0; i < tokens * outputs; ++i) {
      double weight = 0;
      for (int c = 0; c < width; ++c) weight += std::abs(rows.weights[i % outputs * width + c]);
      const double each = on_cpu() || format.code == Code::e2m1 ? 3.5 / 65534 : relative / 2;
      ASSERT_NEAR(found[i], expected[i], weight * each + relative * std::abs(expected[i])) << i;
    }
  }
}

TEST_P(Narrow, BitsDependOnNeitherChunksNorThreads) {
  if (!on_cpu()) GTEST_SKIP() << "only the CPU promises that";
  for (const NarrowFormat& format : all_formats()) {
    SCOPED_TRACE(describe(format));
    const auto weights = load(format, Rows(format));
    const std::vector<float> x = random_values(41 * format.columns(), DType::f32, 2);
    const std::vector<float> alone = in_chunks(*cpu_ops_with(1), x, *weights, 1);
    for (int chunk = 2; chunk <= 12; ++chunk) {
      EXPECT_TRUE(in_chunks(*ops, x, *weights, chunk) == alone) << chunk;
    }
    EXPECT_TRUE(in_chunks(*cpu_ops_with(3), x, *weights, 41) == alone);
  }
}

TEST_P(Narrow, TheLargestSumsDoNotOverflow) {
  if (!on_cpu()) GTEST_SKIP() << "only the CPU sums integers";
  constexpr int width = 20000;
  const NarrowFormat format{Code::int8, ScaleType::f32, true, false, {{.ends = {width}}}};
  for (const int code : {0, 255}) {
    std::vector<std::byte> row(width, static_cast<std::byte>(code));
    append(row, 1.0F);
    append(row, static_cast<std::uint8_t>(255 - code));
    const auto read_row = [&](std::int64_t /*first*/, std::int64_t /*count*/, void* target) {
      std::memcpy(target, row.data(), row.size());
    };
    const auto weights = maker->load({1, width}, {.narrow = format}, {.read = read_row});
    EXPECT_TRUE(all_close(in_chunks(*ops, std::vector<float>(width, -3), *weights, 1),
                          {-3.0 * (2 * code - 255) * width}, 1e-5, 0));
  }
}

TEST_P(Narrow, AnInputThatIsNotFiniteSpoilsItsOwnRowAlone) {
  for (const NarrowFormat& format : all_formats()) {
    std::vector<float> x(3 * format.columns());
    x[77] = NAN;
    x.back() = on_cpu() ? -INFINITY : NAN;  // rounding it to 16 bits would saturate
    const std::vector<float> found = in_chunks(*ops, x, *load(format, Rows(format)), 3);
    for (int i = 0; i < 3 * outputs; ++i) {
      ASSERT_TRUE(i / outputs == 1 ? found[i] == 0 : std::isnan(found[i])) << describe(format);
    }
  }
}

TEST_P(Narrow, ARowWidensToItsWeights) {
  for (const NarrowFormat& format : all_formats()) {
    const Rows rows(format);
    std::vector<float> widened(rows.weights.size());
    for (int row = 0; row < outputs; ++row) {
      format.widen(&rows.bytes[row * format.row().bytes], 0,
                   std::span(widened).subspan(row * format.columns(), format.columns()));
    }
    EXPECT_TRUE(all_close(widened, rows.weights, 1e-6, 0)) << describe(format);
  }
}

TEST_P(Narrow, RandomWeightsAreCentredAndHaveTheirDeviation) {
  for (const NarrowFormat& format : all_formats()) {
    const int width = format.columns();
    std::vector<float> identity(width * width);
    for (int i = 0; i < width; ++i) identity[i * width + i] = 1;
    const auto matrix = maker->random({outputs, width}, {.narrow = format}, 0.02F, 3);
    const std::vector<float> weights = in_chunks(*ops, identity, *matrix, width);
    const double squares = std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0);
    EXPECT_NEAR(std::sqrt(squares / weights.size()), 0.02, 0.004) << describe(format);
    EXPECT_NEAR(std::accumulate(weights.begin(), weights.end(), 0.0) / weights.size(), 0, 0.001)
        << describe(format);
  }
}

TEST_P(Narrow, EveryTilingSplitAndGateMatchesPlainSums) {
  const auto tests =
      gpu_cases<GemmCase>({{1, 48, 136}, {9, 160, 1096}, {33, 72, 272}}, {{16, 17000, 328},
                                                                          {17, 4096, 1096},
                                                                          {50, 200, 2056},
                                                                          {64, 14336, 200},
                                                                          {97, 3072, 576},
                                                                          {200, 7000, 320},
                                                                          {2100, 264, 1096}});
  for_each_generation([&] {
    for (GemmCase test : tests) {
      for (const Encoding encoding : narrow_encodings()) {
        test.encoding = encoding;
        test.has_bias = !test.has_bias;
        check_update(test);
        check_gated(test);
      }
    }
  });
}

TEST_P(Narrow, AnOutputHeadMayHaveAnOddNumberOfRows) {
  for_each_generation([&] {
    for (const Encoding encoding : narrow_encodings()) {
      for (const int rows : gpu_cases<int>({3}, {40, 100, 2100})) {
        const Case scope(*this, concat(rows, " rows, ", encoding));
        const Gemm gemm = prepare({rows, 1001, 192, encoding}, 1001);
        const bool rounds_scales = !on_cpu() && encoding.is_integer();
        check_sums(gemm, project(gemm.plain, *gemm.matrix),
                   rounds_scales ? rounding_error(weight_dtype()) : 1e-5);
      }
    }
  });
}

TEST_P(Narrow, WeightsTakeTheirPackedSizeWithinFivePercent) {
  for (const Encoding encoding : narrow_encodings()) {
    const Weights weights{{2880, 2880}, encoding, weight_dtype()};
    EXPECT_LE(weights.make(*maker)->bytes(), 1.05 * 2880 * weights.narrow.value().row().bytes)
        << encoding;
  }
}

OCTAVO_TEST_ON(Narrow, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
