// octavo._core.engine: python/octavo/_core/engine.pyi is its contract.

#include "engine/engine.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <chrono>

#include "core/check.h"
#include "model/probe.h"
#include "module.h"

namespace octavo::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using namespace engine;
using model::CacheFormat;
using model::ModelConfig;
using model::Probe;
using Tokens = std::vector<std::int32_t>;
/// Of K and of V, one number a KV head.
using HeadNumbers = std::pair<std::vector<float>, std::vector<float>>;

/// Raises KeyboardInterrupt if Ctrl-C has been pressed. Needs the GIL.
void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// A checkpoint over Python's buffers, which cannot be unmapped while it lives.
class BorrowedCheckpoint {
 public:
  using Entry = std::tuple<nb::object, std::string, std::vector<std::int64_t>>;
  using Entries = std::map<std::string, Entry>;

  explicit BorrowedCheckpoint(const Entries& entries) {
    for (const auto& [name, entry] : entries) {
      const auto& [bytes, dtype, shape] = entry;
      const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(view_of(bytes).ptr());
      require(PyBuffer_IsContiguous(&buffer, 'C') != 0, "engine: ", name, " is not contiguous");
      tensors_[name] = {.bytes = {static_cast<const std::byte*>(buffer.buf),
                                  static_cast<std::size_t>(buffer.len)},
                        .dtype = dtype,
                        .shape = shape,
                        .file_backed = is_read_only_mapping(buffer.obj)};
    }
  }

  const model::Checkpoint& tensors() const { return tensors_; }

 private:
  nb::handle view_of(nb::handle exporter) {
    PyObject* view = PyMemoryView_FromObject(exporter.ptr());
    if (view == nullptr) throw nb::python_error();
    return views_.emplace_back(nb::steal(view));
  }

  bool is_read_only_mapping(nb::handle exporter) {
    return exporter && exporter.type().is(mmap_type_) &&
           PyMemoryView_GET_BUFFER(view_of(exporter).ptr())->readonly != 0;
  }

  nb::object mmap_type_ = nb::module_::import_("mmap").attr("mmap");
  std::vector<nb::object> views_;
  model::Checkpoint tensors_;
};

Device parse_device(const std::string& name) {
  require(name == "cpu" || name == "cuda", "engine: device is '", name, "'; use cpu or cuda");
  return name == "cuda" ? Device::cuda() : Device::cpu();
}

ops::Rounding parse_rounding(const std::string& name) {
  constexpr std::array names = {"none", "fixed", "per_row", "per_group"};
  const auto index = std::ranges::find(names, name) - names.begin();
  require(index < std::ssize(names), "engine: there is no rounding '", name, "'");
  return static_cast<ops::Rounding>(index);
}

attention::Math math_for(bool fast) {
  return fast ? attention::Math::fast : attention::Math::exact;
}

void make_cache_format(CacheFormat* self, const std::string& dtype, std::vector<float> k_scales,
                       std::vector<float> v_scales, bool mixes_keys) {
  new (self) CacheFormat{parse_dtype(dtype), std::move(k_scales), std::move(v_scales), mixes_keys};
}

void make_model_config(ModelConfig* self, int vocab_size, int hidden_size, int intermediate_size,
                       int num_layers, int num_heads, int num_kv_heads, int head_dim,
                       float norm_epsilon, bool qkv_bias, bool qk_norm, bool tied_embeddings,
                       const std::vector<int>& windows, const std::vector<float>& frequencies,
                       float attention_factor, const std::string& dtype, bool quantize,
                       const std::string& rounding) {
  new (self) ModelConfig{vocab_size,
                         hidden_size,
                         intermediate_size,
                         num_layers,
                         num_heads,
                         num_kv_heads,
                         head_dim,
                         norm_epsilon,
                         qkv_bias,
                         qk_norm,
                         tied_embeddings,
                         windows,
                         frequencies,
                         attention_factor,
                         parse_dtype(dtype),
                         quantize,
                         parse_rounding(rounding)};
}

void make_engine_config(EngineConfig* self, const std::string& device,
                        std::vector<CacheFormat> cache_formats, int max_model_len,
                        std::optional<int> max_num_batched_tokens, int max_num_seqs,
                        bool enable_chunked_prefill, bool enable_prefix_caching, int page_size,
                        std::optional<int> num_pages, double gpu_memory_utilization, bool fast_math,
                        bool enforce_eager, std::optional<double> target_itl_ms,
                        int tensor_parallel_size, bool ranks_share_gpu) {
  new (self) EngineConfig{.device = parse_device(device),
                          .cache_formats = std::move(cache_formats),
                          .max_model_len = max_model_len,
                          .max_num_batched_tokens = max_num_batched_tokens,
                          .target_itl_ms = target_itl_ms,
                          .max_num_seqs = max_num_seqs,
                          .enable_chunked_prefill = enable_chunked_prefill,
                          .enable_prefix_caching = enable_prefix_caching,
                          .page_size = page_size,
                          .num_pages = num_pages,
                          .gpu_memory_utilization = gpu_memory_utilization,
                          .attention_math = math_for(fast_math),
                          .enforce_eager = enforce_eager,
                          .tensor_parallel_size = tensor_parallel_size,
                          .ranks_share_gpu = ranks_share_gpu};
}

void make_submission(Submission* self, RequestId id, Tokens prompt, std::uint64_t seed,
                     std::optional<int> max_tokens, int min_tokens, Tokens stop_token_ids,
                     float temperature, float top_p, int top_k, float min_p, float presence_penalty,
                     float frequency_penalty, float repetition_penalty,
                     std::map<std::int32_t, float> logit_bias, std::optional<Tokens> allowed,
                     std::optional<int> logprobs, std::optional<int> prompt_logprobs,
                     std::string cache_salt) {
  new (self) Submission{
      .id = id,
      .prompt = std::move(prompt),
      .params = {seed, max_tokens, min_tokens, std::move(stop_token_ids), temperature, top_p, top_k,
                 min_p, presence_penalty, frequency_penalty, repetition_penalty,
                 std::move(logit_bias), std::move(allowed), logprobs, prompt_logprobs},
      .cache_salt = std::move(cache_salt)};
}

void make_engine(Engine* self, const ModelConfig& model, const EngineConfig& config,
                 const std::optional<BorrowedCheckpoint::Entries>& weights) {
  std::optional<BorrowedCheckpoint> checkpoint;
  if (weights) checkpoint.emplace(*weights);
  const nb::gil_scoped_release released;
  new (self) Engine(model, config, checkpoint ? &checkpoint->tensors() : nullptr, [] {
    const nb::gil_scoped_acquire held;
    check_signals();
  });
}

std::vector<HeadNumbers> kv_bounds(const ModelConfig& model,
                                   const BorrowedCheckpoint::Entries& weights) {
  const BorrowedCheckpoint checkpoint(weights);
  const nb::gil_scoped_release released;
  std::vector<HeadNumbers> layers;
  for (const auto& [k, v] : model::kv_bounds(model, checkpoint.tensors()))
    layers.emplace_back(k, v);
  return layers;
}

/// A probe works on the caller's thread, and keeps the GIL.
void make_probe(Probe* self, const ModelConfig& model, const std::string& device,
                const BorrowedCheckpoint::Entries& weights, int max_length) {
  new (self)
      Probe(model, parse_device(device), BorrowedCheckpoint(weights).tensors(), max_length, [] {
        check_signals();
        return true;
      });
}

/// Waits in short turns, because only a thread that holds the GIL can notice Ctrl-C.
std::vector<Event> poll(Engine& engine, double timeout) {
  constexpr double turn = 0.02;
  require(timeout >= 0, "engine.poll: timeout is ", timeout, ", but it must not be negative");
  for (;; timeout -= turn) {
    std::vector<Event> events;
    {
      const nb::gil_scoped_release released;
      events = engine.poll(std::chrono::duration<double>(std::min(timeout, turn)));
    }
    if (!events.empty() || timeout <= turn) return events;
    check_signals();
  }
}

std::optional<const char*> finish_reason(const Event& event) {
  constexpr std::array names = {"stop", "length", "abort", "error"};
  if (!event.finish_reason) return std::nullopt;
  return names.at(static_cast<std::size_t>(*event.finish_reason));
}

void bind_inputs(nb::module_& module) {
  nb::class_<ModelConfig>(module, "ModelConfig")
      .def("__init__", make_model_config, nb::kw_only(), "vocab_size"_a, "hidden_size"_a,
           "intermediate_size"_a, "num_layers"_a, "num_heads"_a, "num_kv_heads"_a, "head_dim"_a,
           "norm_epsilon"_a, "qkv_bias"_a, "qk_norm"_a, "tied_embeddings"_a, "windows"_a,
           "rope_inverse_frequencies"_a, "rope_attention_factor"_a, "dtype"_a, "quantize"_a = false,
           "rounding"_a = "none");

  nb::class_<CacheFormat>(module, "CacheFormat")
      .def("__init__", make_cache_format, "dtype"_a, "k_scales"_a = nb::tuple(),
           "v_scales"_a = nb::tuple(), "mixes_keys"_a = false);

  const EngineConfig config;
  nb::class_<EngineConfig>(module, "EngineConfig")
      .def("__init__", make_engine_config, nb::kw_only(), "device"_a, "cache_formats"_a,
           "max_model_len"_a, "max_num_batched_tokens"_a = nb::none(),
           "max_num_seqs"_a = config.max_num_seqs, "enable_chunked_prefill"_a = true,
           "enable_prefix_caching"_a = true, "page_size"_a = config.page_size,
           "num_pages"_a = nb::none(), "gpu_memory_utilization"_a = config.gpu_memory_utilization,
           "fast_math"_a = false, "enforce_eager"_a = false, "target_itl_ms"_a = nb::none(),
           "tensor_parallel_size"_a = 1, "ranks_share_gpu"_a = false);

  nb::class_<Submission>(module, "Request")
      .def("__init__", make_submission, nb::kw_only(), "id"_a, "prompt"_a, "seed"_a,
           "max_tokens"_a = nb::none(), "min_tokens"_a = 0, "stop_token_ids"_a = nb::tuple(),
           "temperature"_a = 1.0, "top_p"_a = 1.0, "top_k"_a = 0, "min_p"_a = 0.0,
           "presence_penalty"_a = 0.0, "frequency_penalty"_a = 0.0, "repetition_penalty"_a = 1.0,
           "logit_bias"_a = nb::dict(), "allowed_token_ids"_a = nb::none(),
           "logprobs"_a = nb::none(), "prompt_logprobs"_a = nb::none(), "cache_salt"_a = "");
}

void bind_outputs(nb::module_& module) {
  nb::class_<Logprobs>(module, "Logprobs")
      .def_ro("token", &Logprobs::token)
      .def_ro("logprob", &Logprobs::logprob)
      .def_ro("rank", &Logprobs::rank)
      .def_ro("top", &Logprobs::top);

  nb::class_<Event>(module, "Event")
      .def_ro("id", &Event::id)
      .def_ro("token", &Event::token)
      .def_ro("logprobs", &Event::logprobs)
      .def_ro("prompt_logprobs", &Event::prompt_logprobs)
      .def_ro("num_cached_tokens", &Event::num_cached_tokens)
      .def_ro("queue_seconds", &Event::queue_seconds)
      .def_prop_ro("finish_reason", finish_reason)
      .def_ro("message", &Event::message);

  nb::class_<Info>(module, "Info")
      .def_ro("kernels", &Info::kernels)
      .def_ro("device_name", &Info::device_name)
      .def_ro("num_pages", &Info::num_pages)
      .def_ro("token_capacity", &Info::token_capacity)
      .def_ro("cache_bytes", &Info::cache_bytes)
      .def_ro("weight_bytes", &Info::weight_bytes)
      .def_ro("activation_bytes", &Info::activation_bytes)
      .def_ro("max_num_batched_tokens", &Info::max_num_batched_tokens);

  nb::class_<Stats>(module, "Stats")
      .def_ro("running", &Stats::running)
      .def_ro("waiting", &Stats::waiting)
      .def_ro("free_pages", &Stats::free_pages)
      .def_ro("cached_pages", &Stats::cached_pages)
      .def_ro("held_pages", &Stats::held_pages)
      .def_ro("preemptions", &Stats::preemptions)
      .def_ro("prefix_queries", &Stats::prefix_queries)
      .def_ro("prefix_hits", &Stats::prefix_hits)
      .def_ro("steps", &Stats::steps)
      .def_ro("steps_too_slow", &Stats::steps_too_slow)
      .def_ro("computed_tokens", &Stats::computed_tokens);
}

void bind_probe(nb::module_& module) {
  nb::class_<model::Trace>(module, "Trace").def_ro("kernels", &model::Trace::kernels);

  nb::class_<ops::Comparison>(module, "Comparison")
      .def_ro("logprob", &ops::Comparison::logprob)
      .def_ro("divergence", &ops::Comparison::divergence)
      .def_ro("agrees", &ops::Comparison::agrees)
      .def_ro("predicts", &ops::Comparison::predicts);

  const auto run = [](Probe& probe, const Tokens& tokens, const std::vector<CacheFormat>& formats,
                      bool fast_math) { return probe.run(tokens, formats, math_for(fast_math)); };
  const auto compare = [](Probe& probe, const model::Trace& reference, const model::Trace& trial,
                          const Tokens& targets) {
    return probe.compare(reference, trial, targets);
  };
  const auto peaks = [](const Probe& probe, int layer) {
    const auto [k, v] = probe.peaks(layer);
    return HeadNumbers(k, v);
  };
  nb::class_<Probe>(module, "Probe")
      .def("__init__", make_probe, "model"_a, "device"_a, "weights"_a, "max_length"_a)
      .def("run", run, "tokens"_a, "cache_formats"_a, "fast_math"_a = false)
      .def("compare", compare, "reference"_a, "trial"_a, "targets"_a)
      .def("stored", &Probe::stored, "layer"_a)
      .def("peaks", peaks, "layer"_a)
      .def("weight_kinds", &Probe::weight_kinds);
}

}  // namespace

void bind_engine(nb::module_ module) {
  module.attr("MAX_LOGPROBS") = ops::max_top_logprobs;
  bind_inputs(module);
  bind_outputs(module);
  bind_probe(module);
  module.def("kv_bounds", kv_bounds, "model"_a, "weights"_a);

  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<Engine>(module, "Engine")
      .def("__init__", make_engine, "model"_a, "config"_a, "weights"_a.none())
      .def("add", &Engine::add, "requests"_a, without_gil)
      .def(
          "abort", [](Engine& engine, const std::vector<RequestId>& ids) { engine.abort(ids); },
          "ids"_a)
      .def("poll", poll, "timeout"_a)
      .def("info", &Engine::info)
      .def("weight_kinds", &Engine::weight_kinds)
      .def("saturated", &Engine::saturated)
      .def("stats", &Engine::stats)
      .def("close", &Engine::close, without_gil);
}

}  // namespace octavo::python
