#include "measure/measure_attention.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <limits>
#include <set>

#include "core/codec.h"
#include "core/integer.h"
#include "core/random.h"
#include "measure/attention_inputs.h"

namespace octavo::measure {
namespace {

using attention::Attention;
using device::Driver;
using device::Tensor;

constexpr int full_replays = 20;
constexpr int warm_up_replays = 3;
constexpr int plans_in_a_graph = 16;
constexpr int sampled_tokens = 8;
/// Together the caches should be many times the size of any processor's last-level cache.
constexpr std::size_t wanted_cache_bytes = std::size_t{1} << 30;
constexpr double cpu_budget_seconds = 2;

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

Tensor allocate_like(const Driver& driver, const Tensor& tensor) {
  const auto& size = tensor.shape;
  if (tensor.rank == 3) return {driver, tensor.dtype, {size[0], size[1], size[2]}};
  return {driver, tensor.dtype, {size[0], size[1], size[2], size[3], size[4]}};
}

/// Times the calls of one workload on one stream.
class Rig {
 public:
  Rig(const AttentionInputs& inputs, attention::Math math, Device device)
      : driver_(device::open(device)),
        stream_(driver_->make_stream()),
        q_(device.is_cuda() ? clone(inputs.q) : inputs.q),
        out_(allocate_like(*driver_, q_)),
        pools_{device.is_cuda() ? clone(inputs.pool) : inputs.pool},
        attention_(cache_in(pools_[0]).spec(), {.num_heads = static_cast<int>(q_.shape[1]),
                                                .math = math,
                                                .limits = inputs.table.limits()}) {}

  void measure_plan(const PageTable& table, AttentionMeasurement& result) {
    std::vector<double> seconds;
    for (int i = 0; i < full_replays; ++i) {
      driver_->synchronize(*stream_);
      const auto start = std::chrono::steady_clock::now();
      result.plan = attention_.plan(table.batch(), *stream_);
      seconds.push_back(
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    result.plan_seconds = median(seconds);
  }

  /// Times a graph of many plans, and leaves the last for the runs.
  void measure_device_plan(const PageTable& table, AttentionMeasurement& result) {
    const attention::DeviceBatch batch{.query_offsets = keep(table.query_offsets),
                                       .kv_lengths = keep(table.kv_lengths),
                                       .page_ids = keep(table.page_ids),
                                       .page_offsets = keep(table.page_offsets),
                                       .query_tokens = table.query_offsets.back()};
    const device::Graph graph = driver_->capture(*stream_, [&] {
      for (int i = 0; i < plans_in_a_graph; ++i) attention_.plan_on_device(batch, *stream_);
    });
    time(graph, warm_up_replays);
    result.plan_seconds = time(graph, full_replays) / plans_in_a_graph;
    attention_.check();
  }

  void measure_run(AttentionMeasurement& result) {
    const double first_call = time([&](Stream) { run_on_every_cache(); }, 1);
    const auto wanted = static_cast<int>(
        std::min<std::size_t>(ceil_div(wanted_cache_bytes, pools_[0].bytes()), 32));
    const bool gpu = driver_->device().is_cuda();
    const auto cpu_calls = static_cast<int>(std::clamp(cpu_budget_seconds / first_call, 1.0, 1e6));
    result.caches = gpu ? std::max(wanted, 4) : std::clamp(cpu_calls / 3, 1, wanted);
    result.replays = gpu ? full_replays : std::min(cpu_calls / result.caches, full_replays);

    while (std::ssize(pools_) < result.caches) pools_.push_back(clone(pools_[0]));
    const device::Graph graph = driver_->capture(*stream_, [&] { run_on_every_cache(); });
    if (gpu) time(graph, warm_up_replays);
    driver_->fill(out_.data, 0xff, out_.bytes(), *stream_);  // the timed calls must write it all
    result.run_seconds = time(graph, result.replays) / result.caches;
  }

  Tensor download_output() const {
    Tensor host = allocate_like(*device::open(Device::cpu()), out_);
    driver_->copy(host.data, out_.data, out_.bytes(), *stream_);
    driver_->synchronize(*stream_);
    return host;
  }

 private:
  Tensor clone(const Tensor& source) const {
    Tensor copy = allocate_like(*driver_, source);
    driver_->copy(copy.data, source.data, source.bytes(), *stream_);
    return copy;
  }

  /// A copy on the device, for as long as the rig lasts.
  TensorView keep(const std::vector<std::int32_t>& values) {
    const Tensor& copy = arrays_.emplace_back(Tensor(*driver_, DType::i32, {std::ssize(values)}));
    driver_->copy(copy.data, values.data(), copy.bytes(), *stream_);
    return copy;
  }

  void run_on_every_cache() {
    for (const Tensor& pool : pools_) attention_.run(q_, cache_in(pool), out_, {}, *stream_);
  }

  /// The median device time of `work`, which is queued `repeats` times with no wait in between.
  double time(const device::Graph& work, int repeats) const {
    std::vector<std::unique_ptr<device::Event>> marks(repeats + 1);
    for (auto& mark : marks) mark = driver_->make_event();
    marks[0]->record(*stream_);
    for (int i = 0; i < repeats; ++i) {
      work(*stream_);
      marks[i + 1]->record(*stream_);
    }
    marks.back()->wait();
    std::vector<double> seconds(repeats);
    for (int i = 0; i < repeats; ++i) seconds[i] = marks[i + 1]->seconds_since(*marks[i]);
    return median(seconds);
  }

  std::shared_ptr<const Driver> driver_;
  std::shared_ptr<const Stream> stream_;
  Tensor q_;
  Tensor out_;
  std::vector<Tensor> pools_;
  std::vector<Tensor> arrays_;
  Attention attention_;
};

/// Seeded query tokens, spread evenly over the workload's groups of requests.
std::set<int> sample_tokens(const AttentionWorkload& workload) {
  std::vector<int> starts = {0};
  for (const RequestGroup& group : workload.groups) {
    starts.push_back(starts.back() + group.count * group.query_tokens);
  }
  std::set<int> tokens;
  for (int i = 0; i < sampled_tokens; ++i) {
    const std::size_t group = i * workload.groups.size() / sampled_tokens;
    tokens.insert(starts[group] +
                  static_cast<int>(random_bits(3, i) % (starts[group + 1] - starts[group])));
  }
  return tokens;
}

/// One query token's float32 output from the reference kernels: a decode over the keys it sees.
std::vector<float> reference_output(const AttentionInputs& inputs, int token) {
  const PageTable& all = inputs.table;
  const auto& offsets = all.query_offsets;
  const auto request =
      std::upper_bound(offsets.begin(), offsets.end(), token) - offsets.begin() - 1;
  const PageTable decode{{0, 1},
                         {all.kv_lengths[request] - (offsets[request + 1] - 1 - token)},
                         {all.page_offsets[request], all.page_offsets[request + 1]},
                         all.page_ids};

  const TensorView query = inputs.q.slice(0, token, 1);
  std::vector<float> wide_query(query.elements());
  std::vector<float> output(query.elements());
  convert(query.data, query.dtype, wide_query.data(), DType::f32, query.elements());
  const auto view = [&](std::vector<float>& row) {
    return TensorView::dense(row.data(), DType::f32, {}, {1, query.shape[1], query.shape[2]});
  };

  const KvCache cache = cache_in(inputs.pool);
  Attention reference(cache.spec(), {.num_heads = static_cast<int>(query.shape[1]),
                                     .kernels = attention::Kernels::reference,
                                     .limits = decode.limits()});
  reference.plan(decode.batch());
  reference.run(view(wide_query), cache, view(output));
  return output;
}

double relative_error(const AttentionInputs& inputs, const Tensor& out,
                      const std::set<int>& tokens) {
  const auto* values = out.as<BFloat16>();
  if (!std::all_of(values, values + out.elements(),
                   [](BFloat16 value) { return std::isfinite(static_cast<float>(value)); })) {
    return std::numeric_limits<double>::quiet_NaN();
  }
  double error = 0;  // sums of squares
  double size = 0;
  for (const int token : tokens) {
    const auto* actual = out.select(0, token).as<BFloat16>();
    for (const double expected : reference_output(inputs, token)) {
      error += std::pow(static_cast<float>(*actual++) - expected, 2);
      size += expected * expected;
    }
  }
  return std::sqrt(error / size);
}

}  // namespace

AttentionMeasurement measure_attention(const AttentionWorkload& workload, Device device) {
  const AttentionInputs inputs(workload);
  Rig rig(inputs, workload.math, device);
  AttentionMeasurement result;
  rig.measure_plan(inputs.table, result);
  if (workload.device_plan) rig.measure_device_plan(inputs.table, result);
  rig.measure_run(result);
  const std::set<int> tokens = sample_tokens(workload);
  result.error = relative_error(inputs, rig.download_output(), tokens);
  result.error_tokens = static_cast<int>(tokens.size());
  return result;
}

}  // namespace octavo::measure
