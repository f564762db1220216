#include "model/cache.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "core/integer.h"

namespace octavo::model {
namespace {

/// Views a layer's bytes in a plane. The first axis of `shape` is spread evenly over the plane, and
/// the others are dense.
TensorView view_in(const device::Tensor& plane, std::size_t offset, DType dtype,
                   std::initializer_list<std::int64_t> shape) {
  TensorView view = TensorView::dense(plane.as<std::byte>() + offset, dtype, plane.device, shape);
  view.strides[0] = plane.elements() / view.shape[0] / size_of(dtype);
  return view;
}

}  // namespace

StateInputs StateInputs::of(const TensorView& packed) {
  const std::int64_t parts = packed.shape[0] / 2 - 1;
  if (parts == 0) return {};
  return {.first_rows = packed.select(0, 0),
          .counts = packed.select(0, 1),
          .reads = packed.slice(0, 2, parts),
          .writes = packed.slice(0, 2 + parts, parts)};
}

Cache::Cache(const std::vector<CacheNeed>& needs, const CacheLayout& layout,
             const CacheOptions& options, const device::Driver& driver)
    : saturation_(driver.device(), static_cast<int>(needs.size())) {
  for (const std::size_t bytes : layout.plane_bytes) {
    planes_.push_back(
        {driver, DType::e4m3, {options.num_frames, static_cast<std::int64_t>(bytes)}});
  }
  const auto stream = driver.make_stream();
  std::map<std::tuple<DType, int, int, int, int, float>, std::size_t> plan_of;
  for (int index = 0; index < std::ssize(needs); ++index) {
    const CacheLayout::Place& place = layout.layers[index];
    const device::Tensor& plane = planes_[place.plane];
    if (const auto* state = std::get_if<StateNeed>(&needs[index])) {
      const auto floats = static_cast<std::int64_t>(ceil_div(state->bytes, sizeof(float)));
      layers_.push_back(
          {.group = place.group,
           .states = view_in(plane, place.offset, DType::f32, {options.num_frames, floats})});
      continue;
    }
    const auto& need = std::get<KvNeed>(needs[index]);
    const CacheFormat& format = options.formats[index];
    const int kv_heads = need.kv_heads.count;
    const std::int64_t num_pages =
        options.num_frames * layout.groups.paged[place.group].pages_per_frame;
    // One head's keys in a page are contiguous.
    const TensorView pages =
        view_in(plane, place.offset, format.dtype,
                {num_pages, 2, kv_heads, layout.groups.page_size, need.head_dim});
    const device::Tensor scales(driver, DType::f32, {2, kv_heads});
    const auto upload = [&](const std::vector<float>& values, int half) -> Scale {
      if (values.empty()) return {};
      const TensorView share = scales.select(0, half);
      driver.copy(share.data, &values[need.kv_heads.begin], kv_heads * sizeof(float), *stream);
      return {.per_head = share};
    };
    const KvCache view{.k = pages.select(1, 0).transpose(1, 2),
                       .v = pages.select(1, 1).transpose(1, 2),
                       .k_scale = upload(format.k_scales, 0),
                       .v_scale = upload(format.v_scales, 1)};
    // The window decides the group, so layers that share a plan share a page table.
    const auto [plan, is_new] = plan_of.try_emplace(
        {format.dtype, need.heads, kv_heads, need.head_dim, need.window, need.soft_cap},
        plans_.size());
    if (is_new) {
      const int sharing = need.window == 0 ? options.max_sharing_tokens : 0;
      const attention::Limits limits{.max_requests = options.max_requests,
                                     .max_query_tokens = options.max_tokens,
                                     .max_page_ids = 1,  // the tables are read in place
                                     .max_cascade_tokens = sharing};
      const attention::Options kind{.num_heads = need.heads,
                                    .window = need.window,
                                    .soft_cap = need.soft_cap,
                                    .math = options.math,
                                    .limits = limits,
                                    .batch_invariant = options.batch_invariant};
      plans_.push_back(
          {.attention = {view.spec(), kind}, .group = place.group, .shares = sharing > 0});
    }
    layers_.push_back({.group = place.group,
                       .scales = scales,
                       .view = view,
                       .mixes_keys = format.mixes_keys,
                       .saturated = need.is_repeat ? TensorView{} : saturation_.pair(index),
                       .softmax_scale = need.softmax_scale,
                       .plan = plan->second});
  }
  driver.synchronize(*stream);
}

void Cache::plan(const PagedBatch& batch, int tokens, Range layers, Stream stream) {
  const auto own = std::span(layers_).subspan(layers.begin, layers.count);
  for (std::size_t index = 0; index < plans_.size(); ++index) {
    const auto uses_it = [&](const Layer& layer) { return !layer.states && layer.plan == index; };
    if (std::ranges::none_of(own, uses_it)) continue;
    Plan& plan = plans_[index];
    plan.attention.plan_on_device({.query_offsets = batch.query_offsets,
                                   .kv_lengths = batch.kv_lengths,
                                   .page_ids = batch.tables.select(0, plan.group),
                                   .table_rows = batch.table_rows,
                                   .common_pages = plan.shares ? batch.common_pages : TensorView{},
                                   .query_tokens = tokens},
                                  stream);
  }
}

void Cache::check_plans() {
  for (Plan& plan : plans_) plan.attention.check();
}

void Cache::attend(int layer, const TensorView& q, const TensorView& out, const TensorView& sinks,
                   Stream stream) {
  const Layer& own = layers_[layer];
  plans_[own.plan].attention.run(
      q, own.view, out, {.softmax_scale = own.softmax_scale, .allow_padding = true, .sinks = sinks},
      stream);
}

LayerStates Cache::states(int layer, const StateInputs& inputs) const {
  const Layer& own = layers_[layer];
  return {.blocks = own.states,
          .first_rows = inputs.first_rows,
          .counts = inputs.counts,
          .reads = inputs.reads.select(0, own.group),
          .writes = inputs.writes.select(0, own.group)};
}

std::string Cache::kernels() const {
  std::set<std::string> names;
  std::string text;
  for (const Plan& plan : plans_) {
    const std::string name = plan.attention.kernels();
    if (names.insert(name).second) text += (text.empty() ? "" : ", ") + name;
  }
  return text;
}

std::vector<device::Plane> Cache::planes() const {
  std::vector<device::Plane> planes;
  planes.reserve(planes_.size());
  for (const device::Tensor& plane : planes_) {
    planes.push_back({plane.as<std::byte>(), static_cast<std::size_t>(plane.shape[1])});
  }
  return planes;
}

std::size_t Cache::bytes() const {
  std::size_t bytes = 0;
  for (const device::Tensor& plane : planes_) bytes += plane.bytes();
  return bytes;
}

std::size_t Cache::workspace_bytes() const {
  std::size_t bytes = 0;
  for (const Plan& plan : plans_) bytes += plan.attention.workspace_bytes();
  return bytes;
}

}  // namespace octavo::model
