#include "ops/fixture.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/codec.h"
#include "core/random.h"

namespace octavo::ops::testing {
namespace {

/// What lies behind each part of a scratch, to catch writes past its end.
constexpr std::int64_t guard_bytes = 64 << 10;

void convert_all(const void* source, DType from, void* target, DType to, std::int64_t count) {
#pragma omp parallel for if (count > parallel_elements)
  for (std::int64_t i = 0; i < count; i += parallel_elements) {
    convert(static_cast<const std::byte*>(source) + i * size_of(from), from,
            static_cast<std::byte*>(target) + i * size_of(to), to,
            std::min(parallel_elements, count - i));
  }
}

}  // namespace

std::vector<float> rounded_to(DType dtype, std::vector<float> values) {
  std::vector<std::byte> stored(values.size() * size_of(dtype));
  convert_all(values.data(), DType::f32, stored.data(), dtype, std::ssize(values));
  convert_all(stored.data(), dtype, values.data(), DType::f32, std::ssize(values));
  return values;
}

std::vector<float> random_values(std::int64_t count, DType dtype, std::uint64_t seed,
                                 float deviation) {
  std::vector<float> values(count);
#pragma omp parallel for if (count > parallel_elements)
  for (std::int64_t i = 0; i < count; ++i) values[i] = deviation * random_bell(seed, i);
  return rounded_to(dtype, std::move(values));
}

std::vector<float> on_grid(float step, std::vector<float> values) {
  for (float& value : values) value = std::rint(value / step) * step;
  return values;
}

std::vector<double> rms_norm(const std::vector<float>& sums, const std::vector<float>& gains,
                             double epsilon) {
  const std::int64_t width = std::ssize(gains);
  const std::int64_t count = std::ssize(sums);
  std::vector<double> normed(count);
#pragma omp parallel for if (count > parallel_elements)
  for (std::int64_t first = 0; first < count; first += width) {
    double squares = 0;
    for (std::int64_t i = first; i < first + width; ++i) squares += double{sums[i]} * sums[i];
    const double root = std::sqrt(squares / static_cast<double>(width) + epsilon);
    for (std::int64_t i = 0; i < width; ++i) normed[first + i] = sums[first + i] / root * gains[i];
  }
  return normed;
}

double rounding_error(DType dtype) {
  switch (dtype) {
    case DType::e5m2: return 0x1p-3;
    case DType::e4m3: return 0x1p-4;
    case DType::bf16: return 0x1p-8;
    case DType::f16: return 0x1p-11;
    default: return 0x1p-24;
  }
}

::testing::AssertionResult all_close(const std::vector<float>& actual,
                                     const std::vector<double>& expected, double relative,
                                     double absolute) {
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure() << actual.size() << " elements, not " << expected.size();
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (!(std::abs(actual[i] - expected[i]) <= relative * std::abs(expected[i]) + absolute)) {
      return ::testing::AssertionFailure()
             << "element " << i << " is " << actual[i] << ", not " << expected[i];
    }
  }
  return ::testing::AssertionSuccess();
}

OpsTest::Case::Case(OpsTest& test, const std::string& description)
    : test_(test),
      trace_("case", -1, description),
      allocations_(test.memory_.size()),
      scratches_(test.scratches_.size()) {}

OpsTest::Case::~Case() {
  try {
    test_.check_scratches(scratches_);
    test_.driver_->synchronize(*test_.stream_);
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();  // here, so that a kernel's fault names its case
  }
  test_.memory_.resize(allocations_);
}

void OpsTest::SetUp() {
  if (!on_cpu() && device::cuda_device_count() == 0) GTEST_SKIP() << "needs a CUDA device";
  driver_ = device::open(on_cpu() ? Device::cpu() : Device::cuda());
  stream_ = driver_->make_stream();
  open_ops();
}

void OpsTest::open_ops() {
  ops = make_ops(driver_->device(), weight_dtype(), *stream_);
  maker = make_matrix_maker(driver_->device(), weight_dtype());
}

std::vector<InputFormat> OpsTest::input_formats() const {
  return gpu_cases<InputFormat>(
      {{}}, {{Rounding::fixed, input_scale}, {Rounding::per_row}, {Rounding::per_group}});
}

void OpsTest::check_scratches(std::size_t first) {
  while (scratches_.size() > first) {
    GuardedScratch last = scratches_.back();
    scratches_.pop_back();
    const auto is_untouched = [&](const std::uint8_t* guard) {
      return download(guard, guard_bytes) == std::vector<std::uint8_t>(guard_bytes, 0xff);
    };
    EXPECT_TRUE(is_untouched(last.scratch.plain(0, 0).as<std::uint8_t>()))
        << "an op wrote past what it took from the scratch";
    EXPECT_TRUE(is_untouched(last.temporary_end)) << "an op wrote past the temporary room";
  }
}

std::uint8_t* OpsTest::allocate_nans(std::size_t bytes) {
  void* data = memory_.emplace_back(driver_->allocate(std::max<std::size_t>(bytes, 1))).get();
  if (bytes > 0) driver_->fill(data, 0xff, bytes, *stream_);
  driver_->synchronize(*stream_);
  return static_cast<std::uint8_t*>(data);
}

void* OpsTest::upload_bytes(const void* source, std::size_t bytes) {
  void* target = memory_.emplace_back(driver_->allocate(std::max<std::size_t>(bytes, 1))).get();
  if (bytes > 0) driver_->copy(target, source, bytes, *stream_);
  driver_->synchronize(*stream_);
  return target;
}

void OpsTest::download_bytes(void* target, const void* source, std::size_t bytes) {
  if (bytes > 0) driver_->copy(target, source, bytes, *stream_);
  driver_->synchronize(*stream_);
}

TensorView OpsTest::tensor(const std::vector<float>& values, DType dtype, Shape shape) {
  std::vector<std::byte> stored(values.size() * size_of(dtype));
  convert_all(values.data(), DType::f32, stored.data(), dtype, std::ssize(values));
  return TensorView::dense(upload(stored), dtype, driver_->device(), shape);
}

TensorView OpsTest::floats(const std::vector<float>& values) {
  return values.empty() ? TensorView{} : tensor(values, DType::f32, {std::ssize(values)});
}

TensorView OpsTest::activations(std::vector<float> values, std::int64_t rows, std::int64_t width) {
  const std::int64_t room = round_up(rows, row_multiple);
  values.resize(room * width, NAN);
  return tensor(values, activation_dtype(), {room, width}).slice(0, 0, rows);
}

TensorView OpsTest::blank(DType dtype, Shape shape) {
  TensorView view = TensorView::dense(nullptr, dtype, driver_->device(), shape);
  view.data = allocate_nans(view.elements() * size_of(dtype));
  return view;
}

Scratch& OpsTest::scratch_for(ScratchNeed need) {
  std::uint8_t* kept = allocate_nans(need.kept + guard_bytes);
  std::uint8_t* temporary = allocate_nans(need.temporary + guard_bytes);
  scratches_.push_back({.scratch = {driver_->device(), activation_dtype(), kept, temporary, need},
                        .temporary_end = temporary + need.temporary});
  return scratches_.back().scratch;
}

Operand OpsTest::blank_operand(InputFormat format, std::int64_t rows, std::int64_t width) {
  return scratch_for(ScratchNeed::of_operand(format, activation_dtype(), rows, width))
      .operand(format, rows, width);
}

std::vector<float> OpsTest::read(const TensorView& dense) {
  const auto stored = download(dense.as<std::byte>(), dense.elements() * size_of(dense.dtype));
  std::vector<float> values(dense.elements());
  convert_all(stored.data(), dense.dtype, values.data(), DType::f32, dense.elements());
  return values;
}

Decoded OpsTest::decode(const Operand& x, std::int64_t first_row, std::int64_t rows) {
  Decoded decoded = {.dtype = x.elements.dtype,
                     .rounding = x.format.rounding,
                     .first_row = first_row,
                     .rows = rows,
                     .width = x.width(),
                     .values = read(x.elements.slice(0, first_row, rows))};
  const std::int64_t spans = decoded.spans();
  const bool is_plain = decoded.rounding == Rounding::none;
  decoded.scales.assign(rows * spans, is_plain ? 1 : x.format.fixed_scale);
  if (is_plain) return decoded;
  if (decoded.rounding != Rounding::fixed) {
    const auto stored = download(x.scales + first_row, (spans - 1) * x.scale_stride() + rows);
    for (std::int64_t i = 0; i < rows * spans; ++i) {
      decoded.scales[i] = stored[i % spans * x.scale_stride() + i / spans];
    }
  }
#pragma omp parallel for if (rows * x.width() > parallel_elements)
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t i = 0; i < x.width(); ++i) {
      decoded.values[row * x.width() + i] *= static_cast<float>(decoded.scale(row, i));
    }
  }
  return decoded;
}

std::unique_ptr<Matrix> OpsTest::matrix(const std::vector<float>& values, std::int64_t rows,
                                        std::int64_t columns, std::optional<WeightFormat> format) {
  if (!format) format = {.dtype = weight_dtype()};
  const DType dtype = format->dtype;
  const auto read_rows = [&](std::int64_t first, std::int64_t count, void* target) {
    convert(&values[first * columns], DType::f32, target, dtype, count * columns);
  };
  return maker->load({rows, columns}, *format, {.dtype = dtype, .read = read_rows});
}

OpsTest::Selection OpsTest::selection(const std::vector<float>& sums, int rows, int width,
                                      int min_depth) {
  // Each row of the input picks one column of the weights.
  const std::int64_t depth = round_up(std::max(rows, min_depth), 8);
  std::vector<float> x(rows * depth);
  std::vector<float> weights(width * depth);
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::int64_t column = row * (depth / rows);
    x[row * depth + column] = 1;
    for (std::int64_t i = 0; i < width; ++i) weights[i * depth + column] = sums[row * width + i];
  }
  return {matrix(weights, width, depth), activations(x, rows, depth)};
}

void OpsTest::for_each_generation(const std::function<void()>& check) {
  if (on_cpu()) return check();
  for (const char* generation : {"ampere", "ada", "hopper"}) {
    SCOPED_TRACE(generation);
    setenv("OCTAVO_CUDA_FP8", generation, 1);
    try {
      open_ops();
    } catch (const DeviceError&) {
      break;  // this GPU is older
    }
    check();
  }
  unsetenv("OCTAVO_CUDA_FP8");
}

std::unique_ptr<Ops> OpsTest::cpu_ops_with(int threads) const {
  const ThreadCount scope(threads);
  return make_cpu_ops(weight_dtype());
}

std::string name_of_case(const ::testing::TestParamInfo<OpsTest::ParamType>& info) {
  return concat(std::get<0>(info.param), '_', std::get<1>(info.param));
}

}  // namespace octavo::ops::testing
