#include "attention/backend.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "attention/cuda/device_planner.h"
#include "attention/cuda/kernel.h"
#include "attention/cuda/params.h"
#include "attention/cuda/workspace.h"
#include "attention/planner.h"
#include "device/cuda/launch.h"
#include "device/staging.h"
#include "device/tensor.h"

namespace octavo::attention::cuda {
namespace {

double memory_bytes_per_ns(int device) {
  const double transfers_per_ns = 2e-6 * attribute(cudaDevAttrMemoryClockRate, device);
  const double bus_bytes = attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8.0;
  return std::max(h100.bus_efficiency * transfers_per_ns * bus_bytes, 100.0);
}

PlannerModel make_model(const Kernel& kernel, const CacheSpec& spec, const Options& options) {
  const int blocks = kernel.blocks * attribute(cudaDevAttrMultiProcessorCount, spec.device.index);
  const int team_size = choose_team_size(spec.num_kv_heads, blocks);
  const double step_bytes =
      2.0 * kernel.narrow.key_step * team_size * spec.head_dim * size_of(spec.dtype);
  const PlannerModel model{
      .teams = blocks / team_size,
      .team_size = team_size,
      .narrow_queues = kernel.threads / 128,
      .kv_heads = spec.num_kv_heads,
      .group = options.num_heads / spec.num_kv_heads,
      .allow_splits = options.allow_splits,
      .cascade_tokens = options.limits.max_cascade_tokens,
      .medium_rows = kernel.medium_rows,
      .narrow = kernel.narrow,
      .wide = kernel.wide,
      .memory_step = static_cast<float>(step_bytes / memory_bytes_per_ns(spec.device.index))};
  return options.batch_invariant ? model.batch_invariant() : model;
}

/// Blocks that start together tend to share a processing cluster (GPC), whose link to memory cannot
/// feed narrow tiles on all of its multiprocessors. So the narrow teams are dealt among the others,
/// unless each multiprocessor has two blocks: its second is then the narrow one.
int team_stride(const PlannerModel& model, int device) {
  const int multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device);
  return model.teams * model.team_size <= multiprocessors ? choose_team_stride(model.teams) : 1;
}

std::size_t work_list_bytes(const PlannerModel& model, const Limits& limits) {
  return model.max_pieces(limits.max_requests, limits.max_query_tokens) * sizeof(Piece) +
         limits.max_page_ids * sizeof(std::int32_t);
}

/// Counts what the teams do, which each of their members does.
Plan summarise(const PlannerModel& model, const Piece* pieces) {
  Plan plan;
  for (int team = 0; team < model.teams; ++team) {
    bool is_busy = false;
    for (int queue = 0; queue <= model.narrow_queues; ++queue) {
      std::int64_t& tiles = queue < model.narrow_queues ? plan.narrow_tiles : plan.wide_tiles;
      for (int i = queue * model.teams + team; i != Piece::none && pieces[i].rows > 0;
           i = pieces[i].next) {
        if (pieces[i].partial == pieces[i].first_partial) tiles += model.team_size;
        if (pieces[i].splits > 1) plan.splits += model.team_size;
        is_busy = true;
      }
    }
    if (is_busy) plan.workers += model.team_size;
  }
  return plan;
}

Scoring scoring_of(const Options& options) {
  const bool plain = options.soft_cap == 0 && options.alibi_slopes.empty() &&
                     options.custom_mask == CustomMask::none && !options.batch_invariant;
  return plain ? Scoring::plain : Scoring::general;
}

/// Where each key is followed by its value, as in vLLM's cache, memory serves a short pair faster
/// if both halves are asked for at about the same time. With one step in flight, a warp asks for
/// its next values only when the last have arrived, long after their keys. With two, it seldom
/// waits.
int least_depth(const Pages& cache) {
  constexpr int longest_short_row = 128;
  const int row_bytes = cache.head_dim * cache.element_bytes;
  return cache.v == cache.k + row_bytes && row_bytes <= longest_short_row ? 2 : 1;
}

/// Absent if there are no values.
device::Tensor upload(const device::Driver& driver, const std::vector<float>& values) {
  if (values.empty()) return {};
  device::Tensor tensor(driver, DType::f32, {std::ssize(values)});
  const auto stream = driver.make_stream();
  driver.copy(tensor.data, values.data(), tensor.bytes(), *stream);
  driver.synchronize(*stream);
  return tensor;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const CacheSpec& spec, const Options& options)
      : driver_(device::open(spec.device)),
        kernel_(choose_kernel(spec, options.math, scoring_of(options))),
        sink_kernel_(choose_kernel(spec, options.math, Scoring::general)),
        model_(make_model(kernel_, spec, options)),
        mask_{options.causal, options.window},
        page_size_(spec.is_ragged() ? max_length : spec.page_size),
        team_stride_(team_stride(model_, spec.device.index)),
        work_list_(driver_, work_list_bytes(model_, options.limits)),
        device_planner_(*driver_, model_, options.limits.max_requests,
                        options.limits.max_query_tokens),
        narrow_(make_partials(model_.narrow_queues, model_.spread_tiles,
                              std::max(kernel_.narrow.rows, model_.medium_rows))),
        wide_(make_partials(1, folding_partials * model_.teams, kernel_.wide.rows)),
        levels_(*driver_, model_.cascade_tokens, options.num_heads, spec.head_dim),
        soft_cap_(options.soft_cap),
        alibi_slopes_(upload(*driver_, options.alibi_slopes)) {
    const DeviceScope scope(spec.device.index);
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel_.entry), "attention: loading the kernel");
    name_ = concat("cuda ", kernel_.family, " sm_", attributes.ptxVersion,
                   kernel_.math == Math::fast ? " with fast math" : "");
  }

  std::string name() const override { return name_; }

  std::size_t workspace_bytes() const override {
    return work_list_.size() + device_planner_.workspace_bytes() + narrow_.bytes() + wide_.bytes() +
           levels_.bytes() + (alibi_slopes_ ? alibi_slopes_.bytes() : 0);
  }

  bool is_capturing(Stream stream) const override { return driver_->is_capturing(stream); }

  Plan plan(const Batch& batch, Stream stream) override {
    require(!driver_->is_capturing(stream), "attention.plan: a plan cannot be captured in a CUDA ",
            "graph; capture run alone and plan before each replay, or call plan_on_device");
    const auto requests = static_cast<int>(batch.kv_lengths.size());
    const int tokens = batch.query_offsets.back();
    const std::int64_t room = model_.max_pieces(requests, tokens);
    const auto page_ids = batch.page_ids.subspan(
        batch.page_offsets.front(), batch.page_offsets.back() - batch.page_offsets.front());
    const std::vector<std::int32_t> common(batch.shared_pages > 0 ? requests : 0,
                                           batch.shared_pages);
    // The planner reads no page id, so it is given the address of their copy on the device.
    const BatchView view{
        .requests = requests,
        .query_offsets = batch.query_offsets.data(),
        .kv_lengths = batch.kv_lengths.data(),
        .page_ids = reinterpret_cast<std::int32_t*>(pieces() + room) - batch.page_offsets.front(),
        .offsets = batch.page_offsets.data(),
        .common_pages = common.empty() ? nullptr : common.data(),
        .must_share = true,
        .extent = batch.page_offsets.back(),
        .mask = mask_,
        .page_size = page_size_,
        .query_tokens = tokens};
    scratch_.resize(ceil_div(PlannerScratch::bytes(model_, requests, tokens), sizeof(scratch_[0])));
    auto* staged = reinterpret_cast<Piece*>(work_list_.stage());
    Planner(OneThread(), model_, view, scratch_.data(), staged).plan();
    std::ranges::copy(page_ids, reinterpret_cast<std::int32_t*>(staged + room));
    work_list_.upload(room * sizeof(Piece) + page_ids.size_bytes(), stream);
    return summarise(model_, staged);
  }

  int plan_on_device(const BatchView& batch, Stream stream) override {
    device_planner_.plan(batch, pieces(), stream);
    follows_plan_kernel_ = true;
    return 0;  // the kernels skip the rows that q does not have
  }

  Fault take_fault() override { return device_planner_.take_fault(); }

  void run(const Call& call, Stream stream) override {
    require(call.out.dtype != DType::f32,
            "attention.run: ", call.q.dtype == DType::f32 ? "q" : "out",
            " is float32, but a GPU takes bfloat16 or float16");
    require_aligned("attention.run", "q", call.q);
    require_aligned("attention.run", "out", call.out);
    const Pages cache = Pages::of("attention.run", call.cache);
    Params params{.pieces = pieces(),
                  .team_stride = team_stride_,
                  .q = Rows::of(call.q),
                  .results = {Rows::of(call.out), call.lse ? Rows::of(call.lse) : Rows{}},
                  .dtype = call.out.dtype,
                  .fp8_queries = call.q.dtype == DType::e4m3,
                  .tokens = static_cast<int>(std::min<std::int64_t>(call.q.shape[0], INT32_MAX)),
                  .group = Divisor(model_.group),
                  .mask = mask_,
                  .scores = {soft_cap_, alibi_slopes_.as<float>(), call.mask,
                             Rows{call.sinks.data, 0, call.sinks.strides[0]}},
                  .softmax_scale = call.softmax_scale,
                  .cache = cache,
                  .has_segments = model_.has_segments,
                  .narrow = narrow_.view(),
                  .wide = wide_.view(),
                  .levels = levels_.view(),
                  .stages = kernel_.stages,
                  .least_depth = least_depth(cache)};
    launch(call.sinks ? sink_kernel_ : kernel_, params, stream);
  }

 private:
  Piece* pieces() const { return reinterpret_cast<Piece*>(work_list_.device_data()); }

  PartialStore make_partials(int queues_per_team, int for_segments, int rows) const {
    const int for_splits = model_.allow_splits ? max_partials(queues_per_team * model_.teams) : 0;
    const int count = model_.has_segments ? for_segments : for_splits;
    return {*driver_, count * model_.team_size, rows, kernel_.head_dim};
  }

  void launch(const Kernel& kernel, Params& params, Stream stream) {
    std::array<void*, 1> arguments = {&params};
    const DeviceScope scope(driver_->device().index);
    const Launch launch{dim3(model_.team_size, model_.teams), kernel.threads, kernel.shared_bytes};
    // A kernel that starts early reads its plan before it waits, so the planner must have ended.
    const bool early = !std::exchange(follows_plan_kernel_, false) && kernel.starts_early;
    check(launch_kernel(kernel.entry, launch, early, arguments.data(), native(stream)),
          "attention.run");
  }

  std::shared_ptr<const device::Driver> driver_;
  Kernel kernel_;
  Kernel sink_kernel_;  ///< for a run that is given sinks
  PlannerModel model_;
  Mask mask_;
  Divisor page_size_;
  int team_stride_;
  device::StagedBuffer work_list_;     ///< the pieces, then a host batch's page ids
  std::vector<std::int64_t> scratch_;  ///< of the host's planner
  DevicePlanner device_planner_;
  bool follows_plan_kernel_ = false;  ///< the next run is the first after `plan_on_device`
  PartialStore narrow_;
  PartialStore wide_;
  LevelStore levels_;
  float soft_cap_;
  device::Tensor alibi_slopes_;
  std::string name_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const CacheSpec& spec, const Options& options) {
  return std::make_unique<CudaBackend>(spec, options);
}

}  // namespace octavo::attention::cuda
