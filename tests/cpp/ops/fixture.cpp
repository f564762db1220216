#include "ops/fixture.h"

#include <cmath>
#include <cstdlib>

#include "core/codec.h"
#include "core/random.h"

namespace octavo::ops::testing {

std::vector<float> rounded_to(DType dtype, std::vector<float> values) {
  std::vector<std::byte> stored(values.size() * size_of(dtype));
  convert(values.data(), DType::f32, stored.data(), dtype, std::ssize(values));
  convert(stored.data(), dtype, values.data(), DType::f32, std::ssize(values));
  return values;
}

std::vector<float> random_values(std::int64_t count, DType dtype, std::uint64_t seed,
                                 float deviation) {
  std::vector<float> values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = deviation * random_bell(seed, i);
  return rounded_to(dtype, std::move(values));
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

void OpsTest::SetUp() {
  if (!on_cpu() && device::cuda_device_count() == 0) GTEST_SKIP() << "needs a CUDA device";
  driver_ = device::open(on_cpu() ? Device::cpu() : Device::cuda());
  stream_ = driver_->make_stream();
  ops = make_ops(driver_->device(), weight_dtype(), *stream_);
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
  convert(values.data(), DType::f32, stored.data(), dtype, std::ssize(values));
  return TensorView::dense(upload(stored), dtype, driver_->device(), shape);
}

TensorView OpsTest::blank(DType dtype, Shape shape) {
  TensorView view = TensorView::dense(nullptr, dtype, driver_->device(), shape);
  view.data = upload(std::vector<std::uint8_t>(view.elements() * size_of(dtype), 0xff));
  return view;
}

std::vector<float> OpsTest::read(const TensorView& dense) {
  const auto stored = download(dense.as<std::byte>(), dense.elements() * size_of(dense.dtype));
  std::vector<float> values(dense.elements());
  convert(stored.data(), dense.dtype, values.data(), DType::f32, dense.elements());
  return values;
}

std::unique_ptr<Matrix> OpsTest::matrix(std::vector<float> values, std::int64_t rows,
                                        std::int64_t columns) {
  const auto part = TensorView::dense(values.data(), DType::f32, Device::cpu(), {rows, columns});
  return ops->load_matrix({&part, 1}, {});
}

void OpsTest::for_each_generation(const std::function<void()>& check) {
  if (on_cpu()) return check();
  for (const char* generation : {"ampere", "ada", "hopper"}) {
    SCOPED_TRACE(generation);
    setenv("OCTAVO_CUDA_FP8", generation, 1);
    try {
      ops = make_ops(driver_->device(), weight_dtype(), *stream_);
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
