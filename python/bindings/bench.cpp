// octavo._core.bench: the native measurements behind `octavo bench`.

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/check.h"
#include "device/driver.h"
#include "gil.h"
#include "measure/measure_attention.h"
#include "module.h"

namespace octavo::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using measure::AttentionMeasurement;

Device device_of(bool cuda) { return cuda ? Device::cuda() : Device::cpu(); }

AttentionMeasurement measure_attention(const std::vector<std::array<int, 3>>& requests, int heads,
                                       int kv_heads, int head_dim, int page_size,
                                       const std::string& cache_dtype, bool fast, bool cuda,
                                       bool device_plan) {
  measure::AttentionWorkload workload{.heads = heads,
                                      .kv_heads = kv_heads,
                                      .head_dim = head_dim,
                                      .page_size = page_size,
                                      .cache_dtype = parse_dtype(cache_dtype),
                                      .math = fast ? attention::Math::fast : attention::Math::exact,
                                      .device_plan = device_plan};
  for (const auto& [count, query_tokens, kv_tokens] : requests) {
    workload.groups.push_back({count, query_tokens, kv_tokens});
  }
  return measure::measure_attention(workload, device_of(cuda));
}

}  // namespace

void bind_bench(nb::module_ module) {
  nb::class_<AttentionMeasurement>(module, "AttentionMeasurement")
      .def_prop_ro("kernels", [](const AttentionMeasurement& m) { return m.plan.kernels; })
      .def_prop_ro("plan", [](const AttentionMeasurement& m) { return concat(m.plan); })
      .def_ro("run_seconds", &AttentionMeasurement::run_seconds)
      .def_ro("plan_seconds", &AttentionMeasurement::plan_seconds)
      .def_ro("caches", &AttentionMeasurement::caches)
      .def_ro("replays", &AttentionMeasurement::replays)
      .def_ro("error", &AttentionMeasurement::error)
      .def_ro("error_tokens", &AttentionMeasurement::error_tokens);

  module.def("measure_attention", &measure_attention, "requests"_a, "heads"_a, "kv_heads"_a,
             "head_dim"_a, "page_size"_a, "cache_dtype"_a, "fast"_a, "cuda"_a,
             "device_plan"_a = false, nb::call_guard<WithoutGil>());
  module.def(
      "device_name", [](bool cuda) { return device::open(device_of(cuda))->name(); }, "cuda"_a);
}

}  // namespace octavo::python
