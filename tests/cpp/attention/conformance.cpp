#include "attention/conformance.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "attention/resident_batch.h"
#include "core/codec.h"
#include "core/integer.h"
#include "core/random.h"

namespace octavo::attention::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

std::string name_row(const Case& c, std::size_t row) {
  return concat("token ", row / c.heads, ", head ", row % c.heads);
}

/// The keys that a query token sees, by `key % head_dim`.
std::vector<int> count_keys(const Case& c, int request, int token) {
  const auto [queries, keys] = c.requests[request];
  const int position = keys - queries + token;
  const int begin = c.window > 0 ? std::max(0, position + 1 - c.window) : 0;
  const int end = c.causal ? std::max(0, position + 1) : keys;
  std::vector<int> counts(c.head_dim);
  for (int channel = 0; channel < c.head_dim; ++channel) {
    counts[channel] = ceil_div(end - channel, c.head_dim) - ceil_div(begin - channel, c.head_dim);
  }
  if (c.custom_mask == CustomMask::none) return counts;
  const int first = c.custom_mask == CustomMask::tree ? keys - queries : 0;
  for (int key = std::max(begin, first); key < end; ++key) {
    if (!c.shows(request, token, key - first)) --counts[key % c.head_dim];
  }
  return counts;
}

/// Compares the LSE of the planned rows, and checks that the padding rows are still NaN.
AssertionResult check_lse_and_padding(const Case& c, const Result& actual, const Result& expected,
                                      float tolerance) {
  for (std::size_t row = 0; row < expected.lse.size(); ++row) {
    const float got = actual.lse[row];
    const float want = expected.lse[row];
    const bool near =
        std::isinf(want) ? got == want : std::abs(got - want) <= tolerance + 1e-5F * std::abs(want);
    if (!near) return AssertionFailure() << name_row(c, row) << ": LSE " << got << ", not " << want;
  }
  const auto is_nan = [](float value) { return std::isnan(value); };
  if (!std::all_of(actual.out.begin() + std::ssize(expected.out), actual.out.end(), is_nan) ||
      !std::all_of(actual.lse.begin() + std::ssize(expected.lse), actual.lse.end(), is_nan)) {
    return AssertionFailure() << "a padding row was written";
  }
  return AssertionSuccess();
}

}  // namespace

Case Route::shape(Case c) const {
  c.requests = {{rows / (c.heads / c.kv_heads), split ? 3075 : 149}};
  c.allow_splits = split;
  return c;
}

Result reference_result(Case c) {
  c.q = [q = c.q, dtype = c.query](const Element& element) {
    return visit_float(dtype, [&]<class T>(T) { return float(narrow_to<T>(q(element))); });
  };
  c.query = DType::f32;
  c.cascade = false;
  if (c.shared_pages == 0) c.page_size = 32;
  c.layout = Layout::nhd;
  c.strided = false;
  c.min_pages = c.padding_rows = 0;

  const auto host = device::open(Device::cpu());
  const Problem problem(*host, c);
  Options options = c.options();
  options.kernels = Kernels::reference;
  Attention attention(problem.cache().spec(), options);
  attention.plan(problem.table().batch());
  problem.run(attention);
  return problem.take_result();
}

Case counting(Case c) {
  c.q = constant(0);
  c.v = [dim = c.head_dim](const Element& e) { return e.token % dim == e.channel ? 1.0F : 0.0F; };
  return c;
}

Result counted_result(const Case& c) {
  Result result;
  for (int request = 0; request < std::ssize(c.requests); ++request) {
    for (int token = 0; token < c.requests[request].queries; ++token) {
      const std::vector<int> counts = count_keys(c, request, token);
      const auto seen = static_cast<float>(std::accumulate(counts.begin(), counts.end(), 0));
      for (int head = 0; head < c.heads; ++head) {
        const float total = seen + (c.sinks.empty() ? 0 : std::exp(c.sinks[head % c.sinks.size()]));
        for (const int count : counts)
          result.out.push_back(count > 0 ? static_cast<float>(count) / total : 0);
        result.lse.push_back(std::log(total));
      }
    }
  }
  return result;
}

AssertionResult is_close(const Case& c, const Result& actual, const Result& expected) {
  const float slack = c.math == Math::fast ? 10 : 1;
  double total_error = 0;  // sums of squares
  double total_size = 0;
  for (std::size_t row = 0; row < expected.lse.size(); ++row) {
    double error = 0;
    double size = 0;
    for (std::size_t i = row * c.head_dim; i < (row + 1) * c.head_dim; ++i) {
      error += std::pow(double{actual.out[i]} - expected.out[i], 2);
      size += std::pow(double{expected.out[i]}, 2);
    }
    if (!(std::sqrt(error) <= 0.01 * slack * std::sqrt(size))) {
      return AssertionFailure() << name_row(c, row) << ": error " << std::sqrt(error / size);
    }
    total_error += error;
    total_size += size;
  }
  if (std::sqrt(total_error) > 0.004 * slack * std::sqrt(total_size)) {
    return AssertionFailure() << "error " << std::sqrt(total_error / total_size);
  }
  return check_lse_and_padding(c, actual, expected, 0.01F * slack);
}

AssertionResult is_exact(const Case& c, const Result& actual, const Result& expected,
                         float tolerance) {
  for (std::size_t i = 0; i < expected.out.size(); ++i) {
    if (!(std::abs(actual.out[i] - expected.out[i]) <= tolerance * std::abs(expected.out[i]))) {
      return AssertionFailure() << name_row(c, i / c.head_dim) << ", channel " << i % c.head_dim
                                << ": " << actual.out[i] << ", not " << expected.out[i];
    }
  }
  return check_lse_and_padding(c, actual, expected, 1e-4F);
}

bool same_bits(const std::vector<float>& a, const std::vector<float>& b) {
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0);
}

void Conformance::SetUp() {
  const bool cuda = GetParam() == "cuda";
  if (cuda && device::cuda_device_count() == 0) GTEST_SKIP() << "there is no CUDA device";
  driver_ = device::open(cuda ? Device::cuda() : Device::cpu());
}

Attention Conformance::make_attention(const CacheSpec& spec, Options options) const {
  options.kernels = GetParam() == "reference" ? Kernels::reference : Kernels::automatic;
  return {spec, options};
}

Result Conformance::solve(const Case& c, const Route* route) const {
  const Problem problem(driver(), c);
  Attention attention = make_attention(problem.cache().spec(), c.options());
  const std::uint64_t lot = random_bits(c.tokens(), problem.cache().k.elements() + c.window);
  std::optional<Result> by_device;
  // The host obeys `shared_pages`, while the device shares what pays, so their bits may differ.
  if (on_gpu() ? !c.cascade : lot % 2 == 1) {
    const ResidentBatch resident(driver(), c, problem, static_cast<Form>(lot % 3));
    attention.plan_on_device(resident.batch());
    problem.run(attention);
    by_device = problem.take_result();
    EXPECT_NO_THROW(attention.check());
  }

  const Plan plan = problem.plan(attention);
  if (route != nullptr && on_gpu()) {
    const bool has_medium_tiles =
        plan.kernels.starts_with("cuda wgmma") && size_of(c.cache) == 1 && c.head_dim <= 128;
    const bool is_narrow = route->rows <= (has_medium_tiles ? 32 : 16);
    EXPECT_EQ(plan.narrow_tiles > 0, is_narrow) << plan;
    EXPECT_EQ(plan.wide_tiles > 0, !is_narrow) << plan;
    EXPECT_EQ(plan.splits > 0, route->split) << plan;
  }
  if (!c.allow_splits) {
    EXPECT_EQ(plan.splits, 0) << plan;
  }
  if (by_device && !on_gpu()) return *by_device;
  problem.run(attention);
  Result result = problem.take_result();
  if (by_device) {
    EXPECT_TRUE(same_bits(result.out, by_device->out) && same_bits(result.lse, by_device->lse))
        << "the device's plan gives other results than the host's";
  }
  return result;
}

void Conformance::expect_reference(const Case& c, const Route* route) const {
  EXPECT_TRUE(is_close(c, solve(c, route), reference_result(c)));
}

void Conformance::expect_reference_on_every_route(const Case& c) const {
  for (const Route& route : routes) {
    SCOPED_TRACE(route.name);
    expect_reference(route.shape(c), &route);
  }
}

void Conformance::expect_counts(const Case& c) const {
  const float rounding = c.output() == DType::bf16 ? 0x1p-8F : 0x1p-10F;
  EXPECT_TRUE(is_exact(c, solve(counting(c)), counted_result(c), rounding));
}

}  // namespace octavo::attention::test
