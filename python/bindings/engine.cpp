// octavo._core.engine: the native engine. It speaks token ids; text and files belong to Python.

#include "engine/engine.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unordered_map.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <chrono>

#include "core/check.h"
#include "fields.h"
#include "gil.h"
#include "module.h"

namespace octavo::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using namespace engine;
using Tokens = std::vector<std::int32_t>;

void make_submission(Submission* self, RequestId id, Tokens prompt, std::uint64_t seed,
                     std::optional<int> max_tokens, int min_tokens, Tokens stop_token_ids,
                     float temperature, float top_p, int top_k, float min_p, float presence_penalty,
                     float frequency_penalty, float repetition_penalty,
                     const std::optional<Biases>& logit_bias, std::optional<Tokens> allowed,
                     std::optional<int> logprobs, std::optional<int> prompt_logprobs,
                     std::string cache_salt, std::int64_t priority) {
  new (self) Submission{.id = id,
                        .prompt = std::move(prompt),
                        .params = {.seed = seed,
                                   .max_tokens = max_tokens,
                                   .min_tokens = min_tokens,
                                   .stop_token_ids = std::move(stop_token_ids),
                                   .temperature = temperature,
                                   .top_p = top_p,
                                   .top_k = top_k,
                                   .min_p = min_p,
                                   .presence_penalty = presence_penalty,
                                   .frequency_penalty = frequency_penalty,
                                   .repetition_penalty = repetition_penalty,
                                   .logit_bias = logit_bias.value_or(Biases()),
                                   .allowed_token_ids = std::move(allowed),
                                   .logprobs = logprobs,
                                   .prompt_logprobs = prompt_logprobs},
                        .cache_salt = std::move(cache_salt),
                        .priority = priority};
}

void make_engine(Engine* self, const model::ModelSpec& model, EngineConfig config,
                 const std::optional<model::Checkpoint>& weights,
                 const std::optional<model::Checkpoint>& drafter_weights) {
  config.speculation.checkpoint = drafter_weights ? &*drafter_weights : nullptr;
  const WithoutGil released;
  new (self) Engine(model, config, weights ? &*weights : nullptr, [] {
    const WithGil held;
    check_signals();
  });
}

/// Waits in short turns, because only a thread that holds the GIL can notice Ctrl-C.
std::vector<Event> poll(Engine& engine, double timeout) {
  constexpr double turn = 0.02;
  require(timeout >= 0, "engine.poll: timeout is ", timeout, ", but it must not be negative");
  for (;; timeout -= turn) {
    std::vector<Event> events;
    {
      const WithoutGil released;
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

std::pair<std::int64_t, std::int64_t> experts_reached(const Engine& engine) {
  const auto [experts, routings] = engine.experts_reached();
  return {experts, routings};
}

std::vector<int> windows(const Info& info) {
  std::vector<int> lengths;
  for (const model::PageGroup& group : info.groups.paged) {
    if (group.window > 0) lengths.push_back(group.window);
  }
  return lengths;
}

void bind_inputs(nb::module_& module) {
  bind_struct(module, "Speculation", "src/engine/config.h explains each option.",
              field("max_drafts", &Speculation::max_drafts),
              field("is_fixed", &Speculation::is_fixed), field("drafter", &Speculation::drafter),
              field("lookup_min", &Speculation::lookup_min),
              field("lookup_max", &Speculation::lookup_max));

  bind_struct(
      module, "EngineConfig", "src/engine/config.h explains each option.",
      field("device", &EngineConfig::device), field("cache_formats", &EngineConfig::cache_formats),
      field("max_model_len", &EngineConfig::max_model_len),
      field("fit_model_len", &EngineConfig::fit_model_len),
      field("max_num_batched_tokens", &EngineConfig::max_num_batched_tokens),
      field("target_itl_ms", &EngineConfig::target_itl_ms),
      field("max_num_seqs", &EngineConfig::max_num_seqs),
      field("enable_chunked_prefill", &EngineConfig::enable_chunked_prefill),
      field("enable_prefix_caching", &EngineConfig::enable_prefix_caching),
      field("page_size", &EngineConfig::page_size), field("num_pages", &EngineConfig::num_pages),
      field("kv_offloading_size", &EngineConfig::kv_offloading_size),
      field("gpu_memory_utilization", &EngineConfig::gpu_memory_utilization),
      field("attention_math", &EngineConfig::attention_math),
      field("batch_invariant", &EngineConfig::batch_invariant),
      field("enforce_eager", &EngineConfig::enforce_eager),
      field("speculation", &EngineConfig::speculation),
      field("tensor_parallel_size", &EngineConfig::tensor_parallel_size),
      field("ranks_share_gpu", &EngineConfig::ranks_share_gpu));

  nb::class_<Biases>(module, "Biases", "A logit_bias, which any number of requests can share.")
      .def(nb::init<const Biases::ByToken&>(), "by_token"_a);

  nb::class_<Submission>(
      module, "Request",
      "One completion of one prompt. src/engine/submission.h explains each option.")
      .def("__init__", make_submission, nb::kw_only(), "id"_a, "prompt"_a, "seed"_a,
           "max_tokens"_a = nb::none(), "min_tokens"_a = 0, "stop_token_ids"_a = nb::tuple(),
           "temperature"_a = 1.0, "top_p"_a = 1.0, "top_k"_a = 0, "min_p"_a = 0.0,
           "presence_penalty"_a = 0.0, "frequency_penalty"_a = 0.0, "repetition_penalty"_a = 1.0,
           "logit_bias"_a = nb::none(), "allowed_token_ids"_a = nb::none(),
           "logprobs"_a = nb::none(), "prompt_logprobs"_a = nb::none(), "cache_salt"_a = "",
           "priority"_a = 0);
}

void bind_outputs(nb::module_& module) {
  nb::class_<Logprobs>(module, "Logprobs", "One position, before penalties and temperature.")
      .def_ro("token", &Logprobs::token)
      .def_ro("logprob", &Logprobs::logprob)
      .def_ro("rank", &Logprobs::rank, "1 for the likeliest token.")
      .def_ro("top", &Logprobs::top, "(token, logprob), likeliest first.");

  nb::class_<Event>(
      module, "Event",
      "A request's new token, or its end, or both. Only its last has a finish reason.")
      .def_ro("id", &Event::id)
      .def_ro("token", &Event::token,
              "None only with abort and error. With stop, it is the stop token.")
      .def_ro("logprobs", &Event::logprobs)
      .def_ro("draft", &Event::draft, "The token that was proposed in place of `token`, if any.")
      .def_ro("draft_depth", &Event::draft_depth, "How many drafts came before that one.")
      .def_ro("prompt_logprobs", &Event::prompt_logprobs,
              "With the first token, if asked for: one for each prompt token but the first.")
      .def_ro("num_cached_tokens", &Event::num_cached_tokens)
      .def_ro("queue_seconds", &Event::queue_seconds)
      .def_prop_ro("finish_reason", finish_reason,
                   nb::sig("def finish_reason(self) -> typing.Literal['stop', 'length', 'abort', "
                           "'error'] | None"))
      .def_ro("message", &Event::message);

  nb::class_<Info>(module, "Info")
      .def_ro("kernels", &Info::kernels)
      .def_ro("device_name", &Info::device_name)
      .def_ro("num_pages", &Info::num_pages,
              "The cache's frames, which are pages where all layers keep the same tokens.")
      .def_ro("token_capacity", &Info::token_capacity, "The longest request that the cache holds.")
      .def_ro(
          "request_capacity", &Info::request_capacity,
          "How many requests it holds at once, of that length or max_model_len if that is less.")
      .def_prop_ro("windows", windows, "The lengths of those that give their pages back.")
      .def_prop_ro("has_states", [](const Info& info) { return info.groups.state_parts > 0; })
      .def_ro("cache_bytes", &Info::cache_bytes)
      .def_ro("num_host_pages", &Info::num_host_pages, "The host tier's frames.")
      .def_ro("host_bytes", &Info::host_bytes)
      .def_ro("weight_bytes", &Info::weight_bytes)
      .def_ro("activation_bytes", &Info::activation_bytes)
      .def_ro("max_drafts", &Info::max_drafts)
      .def_ro("max_num_batched_tokens", &Info::max_num_batched_tokens);

  nb::class_<Stats>(module, "Stats", "A snapshot, no older than the last event.")
      .def_ro("running", &Stats::running)
      .def_ro("waiting", &Stats::waiting)
      .def_ro("free_pages", &Stats::free_pages)
      .def_ro("cached_pages", &Stats::cached_pages)
      .def_ro("held_pages", &Stats::held_pages)
      .def_ro("saved_states", &Stats::saved_states)
      .def_ro("preemptions", &Stats::preemptions)
      .def_ro("prefix_queries", &Stats::prefix_queries)
      .def_ro("prefix_hits", &Stats::prefix_hits)
      .def_ro("free_host_pages", &Stats::free_host_pages)
      .def_ro("cached_host_pages", &Stats::cached_host_pages)
      .def_ro("held_host_pages", &Stats::held_host_pages)
      .def_ro("host_queries", &Stats::host_queries)
      .def_ro("host_hits", &Stats::host_hits)
      .def_ro("host_stores", &Stats::host_stores)
      .def_ro("host_loads", &Stats::host_loads)
      .def_ro("host_waits", &Stats::host_waits)
      .def_ro("steps", &Stats::steps)
      .def_ro("steps_too_slow", &Stats::steps_too_slow)
      .def_ro("drafted_decodes", &Stats::drafted_decodes)
      .def_ro("drafts", &Stats::drafts)
      .def_ro("accepted_drafts", &Stats::accepted_drafts, "By their place among their decode's.")
      .def_ro("computed_tokens", &Stats::computed_tokens);
}

}  // namespace

void bind_engine(nb::module_ module) {
  module.attr("MAX_LOGPROBS") = ops::max_top_logprobs;
  module.attr("MAX_DRAFTS") = ops::max_drafts;
  module.attr("MAX_LOOKUP") = ops::NgramRule::most_tokens;
  bind_inputs(module);
  bind_outputs(module);

  const nb::call_guard<WithoutGil> without_gil;
  nb::class_<Engine>(module, "Engine",
                     "Generates on a thread of its own, which never takes the GIL. Any thread may "
                     "call any method, and none waits for a running step.")
      .def("__init__", make_engine, "model"_a, "config"_a, "weights"_a.none(),
           "drafter_weights"_a = nb::none(),
           "Loads the model without the GIL; Ctrl-C interrupts it. None makes random weights.")
      .def("add", &Engine::add, "requests"_a, without_gil,
           "Queues all of them, in order, or raises ValueError and queues none.")
      .def(
          "abort", [](Engine& engine, const std::vector<RequestId>& ids) { engine.abort(ids); },
          "ids"_a, "Ends each, unless it ends by itself first. Unknown ids are ignored.")
      .def("poll", poll, "timeout"_a,
           "Every event since the last call, after waiting up to so many seconds for the first. "
           "Once the engine has failed or is closed, and no event is left, it raises.")
      .def("info", &Engine::info)
      .def("weight_kinds", &Engine::weight_kinds)
      .def("saturated", &Engine::saturated,
           "For each layer, the elements of K and of V that were too large for its cache.")
      .def("experts_reached", experts_reached,
           "(experts, routings) so far. Their ratio is the mean number of experts that a step "
           "reaches in a layer.")
      .def("stats", &Engine::stats)
      .def("close", &Engine::close, without_gil);
}

}  // namespace octavo::python
