// octavo._core.model: a checkpoint's tensors, and the measuring of a model without an engine.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/unordered_map.h>
#include <nanobind/stl/vector.h>

#include "fields.h"
#include "gil.h"
#include "model/file.h"
#include "model/probe.h"
#include "module.h"

namespace octavo::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using namespace model;
using Tokens = std::vector<std::int32_t>;
using HeadNumbers = std::pair<std::vector<float>, std::vector<float>>;

nb::bytes read_bytes(const File& file, std::int64_t offset, std::size_t count) {
  std::vector<std::byte> bytes(count);
  file.read(offset, bytes);
  return nb::bytes(bytes.data(), count);
}

void make_stored_tensor(StoredTensor* self, std::shared_ptr<File> file, std::int64_t offset,
                        std::string dtype, Shape shape) {
  new (self) StoredTensor{.storage = std::move(file),
                          .offset = offset,
                          .dtype = std::move(dtype),
                          .shape = std::move(shape)};
}

std::vector<float> floats_of(const StoredTensor& tensor) {
  return FoundTensor({{"a tensor", tensor}}, "a tensor").floats();
}

nb::bytes first_bytes(const StoredTensor& tensor, std::size_t count) {
  std::vector<std::byte> bytes(count);
  tensor.storage->read(tensor.offset, bytes);
  return nb::bytes(bytes.data(), count);
}

std::vector<HeadNumbers> bounds_of(const ModelSpec& model, const Checkpoint& checkpoint) {
  const WithoutGil released;
  std::vector<HeadNumbers> layers;
  for (const auto& [k, v] : kv_bounds(model, checkpoint)) layers.emplace_back(k, v);
  return layers;
}

void make_probe(Probe* self, const ModelSpec& model, Device device, const Checkpoint& checkpoint,
                int max_length) {
  new (self) Probe(model, device, checkpoint, max_length, [] {
    check_signals();
    return true;
  });
}

void bind_checkpoint(const nb::module_& module) {
  nb::class_<File>(module, "File", "Stays open for as long as one of its tensors lives.")
      .def(nb::init<std::filesystem::path>(), "path"_a)
      .def_prop_ro("size", &File::size)
      .def("read", read_bytes, "offset"_a, "count"_a);

  nb::class_<StoredTensor>(module, "StoredTensor", "Its dtype is only checked if it is used.")
      .def("__init__", make_stored_tensor, "file"_a, "offset"_a, "dtype"_a, "shape"_a)
      .def_ro("offset", &StoredTensor::offset)
      .def_ro("dtype", &StoredTensor::dtype)
      .def_ro("shape", &StoredTensor::shape)
      .def("read", first_bytes, "count"_a, "So many of its first bytes.")
      .def("floats", floats_of, "The elements of a float32, float16 or bfloat16 tensor.");
}

void bind_cache_format(const nb::module_& module) {
  nb::enum_<attention::Math>(module, "Math", "With fast, attention may multiply in FP8.")
      .value("exact", attention::Math::exact)
      .value("fast", attention::Math::fast);

  bind_struct(module, "CacheFormat", "How one layer stores its keys and values.",
              field("dtype", &CacheFormat::dtype), field("k_scales", &CacheFormat::k_scales),
              field("v_scales", &CacheFormat::v_scales),
              field("mixes_keys", &CacheFormat::mixes_keys));
}

void bind_probe(const nb::module_& module) {
  nb::class_<Trace>(module, "Trace", "Enough of one run to give the logits of every position.")
      .def_ro("kernels", &Trace::kernels);

  using ops::Comparison;
  nb::class_<Comparison>(module, "Comparison", "One position of a trial run.")
      .def_ro("logprob", &Comparison::logprob, "Of the target.")
      .def_ro("divergence", &Comparison::divergence, "KL(reference, trial), in nats.")
      .def_ro("agrees", &Comparison::agrees, "Both runs have the same likeliest token.")
      .def_ro("predicts", &Comparison::predicts, "The trial's likeliest token is the target.");

  const auto run = [](Probe& probe, const Tokens& tokens, const std::vector<CacheFormat>& formats,
                      attention::Math math) { return probe.run(tokens, formats, math); };
  const auto compare = [](Probe& probe, const Trace& reference, const Trace& trial,
                          const Tokens& targets) {
    return probe.compare(reference, trial, targets);
  };
  const auto peaks = [](const Probe& probe, int layer) {
    const auto [k, v] = probe.peaks(layer);
    return HeadNumbers(k, v);
  };
  nb::class_<Probe>(module, "Probe", "A model to measure. It keeps the GIL; Ctrl-C interrupts it.")
      .def("__init__", make_probe, "model"_a, "device"_a, "weights"_a, "max_length"_a)
      .def("run", run, "tokens"_a, "cache_formats"_a, "math"_a = attention::Math::exact,
           "Reads the tokens into a new cache.")
      .def("compare", compare, "reference"_a, "trial"_a, "targets"_a,
           "The last positions of two runs, one for each target.")
      .def("stored", &Probe::stored, "layer"_a,
           "What the last run stored, before scales: [K and V, KV heads, tokens, head_dim].")
      .def("peaks", peaks, "layer"_a, "The largest magnitudes among those, of K and of V, by head.")
      .def("weight_kinds", &Probe::weight_kinds);
}

}  // namespace

void bind_model(nb::module_ module) {
  bind_checkpoint(module);
  bind_cache_format(module);
  bind_probe(module);
  module.def("kv_bounds", bounds_of, "model"_a, "weights"_a,
             "For each layer, what no key and no value of each head can exceed, but for rounding.");
}

}  // namespace octavo::python
