#include "model/probe.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <numeric>
#include <utility>

#include "core/check.h"
#include "core/codec.h"
#include "core/integer.h"

namespace octavo::model {
namespace {

constexpr int page_size = 16;
/// Rows of logits that are held at once, for each of two runs.
constexpr std::int64_t slab_rows = 128;

template <class T>
std::vector<T> count_from(T first, int count) {
  std::vector<T> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

/// The `StateInputs` of a lone request whose state is in the first frames, one array after another.
std::vector<std::int32_t> lone_state(int parts, int position, int tokens) {
  std::vector<std::int32_t> values = {0, tokens};
  for (int part = 0; part < parts; ++part)
    values.push_back(position == 0 ? StateInputs::none : part);
  for (int part = 0; part < parts; ++part) values.push_back(part);
  return values;
}

}  // namespace

Probe::Probe(const ModelSpec& model, Device device, const Checkpoint& checkpoint, int max_length,
             KeepGoing keep_going)
    : vocab_size_(model.vocab_size),
      max_length_(max_length),
      chunk_(std::min(max_length, device.is_cuda() ? 8192 : 512)),
      keep_going_(std::move(keep_going)),
      driver_(device::open(device)),
      stream_(driver_->make_stream()),
      ops_(ops::make_ops(device, model.dtype, *stream_)) {
  validate(model);
  validate_device(model, device);
  require(max_length > 0, "probe: max_length is ", max_length, ", but it must be positive");
  needs_ = cache_needs(model, {});
  survey_weights(model, {}, &checkpoint);
  const Rank rank{*driver_, *stream_, *ops_, communicator_};
  decoder_ = std::make_unique<Decoder>(
      model, load_weights(model, rank, &checkpoint, keep_going_), rank,
      DecoderLimits{.tokens = chunk_, .positions = max_length, .logit_rows = slab_rows});
}

Probe::~Probe() {
  try {
    driver_->synchronize(*stream_);  // an interrupted run may have left work in the queue
  } catch (const Error&) {           // NOLINT(bugprone-empty-catch): a failed device runs nothing
  }
}

template <class T>
device::Tensor Probe::upload(std::span<const T> values) const {
  device::Tensor tensor(*driver_, sizeof(T) == 8 ? DType::i64 : DType::i32, {std::ssize(values)});
  driver_->copy(tensor.data, values.data(), tensor.bytes(), *stream_);
  return tensor;
}

void Probe::check_tokens(std::span<const std::int32_t> tokens) const {
  require(!tokens.empty() && std::ssize(tokens) <= max_length_, "probe: there are ", tokens.size(),
          " tokens, outside 1 to ", max_length_);
  for (const std::int32_t token : tokens) {
    require(token >= 0 && token < vocab_size_, "probe: there is a token id ", token,
            ", but the model's ids run from 0 to ", vocab_size_ - 1);
  }
}

Trace Probe::run(std::span<const std::int32_t> tokens, const std::vector<CacheFormat>& formats,
                 attention::Math math) {
  check_tokens(tokens);
  validate(formats, needs_);
  length_ = static_cast<int>(tokens.size());
  const CacheLayout layout(needs_, formats, page_size, max_length_);
  const int num_pages = ceil_div(length_, page_size);
  const int parts = layout.groups.state_parts;
  // The state takes the first frames. Each group then keeps every page, in frames of its own.
  int frames = parts;
  std::vector<std::int32_t> pages;  // [groups, num_pages]
  std::vector<std::int64_t> slot_ids;
  for (const PageGroup& group : layout.groups.paged) {
    const int first = frames * group.pages_per_frame;
    std::ranges::copy(count_from(first, num_pages), std::back_inserter(pages));
    std::ranges::copy(count_from(std::int64_t{first} * page_size, length_),
                      std::back_inserter(slot_ids));
    frames += ceil_div(num_pages, group.pages_per_frame);
  }
  first_pages_.clear();
  for (std::size_t layer = 0; layer < needs_.size(); ++layer) {
    const bool has_pages = std::holds_alternative<KvNeed>(needs_[layer]);
    first_pages_.push_back(has_pages ? pages[layout.layers[layer].group * num_pages] : 0);
  }
  cache_.reset();
  cache_ = std::make_unique<Cache>(
      needs_, layout,
      CacheOptions{.formats = formats, .num_frames = frames, .math = math, .max_tokens = chunk_},
      *driver_);

  const device::Tensor ids = upload(tokens);
  const device::Tensor positions = upload<std::int32_t>(count_from(0, length_));
  const device::Tensor slots = upload<std::int64_t>(slot_ids);
  const device::Tensor tables = upload<std::int32_t>(pages);
  Trace trace{
      .states = {*driver_, ops_->activation_dtype(), {length_, decoder_->states().shape[1]}},
      .kernels = cache_->kernels()};
  for (int first = 0; first < length_; first += chunk_) {
    const int count = std::min(chunk_, length_ - first);
    const device::Tensor query_offsets = upload<std::int32_t>(std::array{0, count});
    const device::Tensor kv_lengths = upload<std::int32_t>(std::array{first + count});
    const device::Tensor state = upload<std::int32_t>(lone_state(parts, first, count));
    ops_->run_step([&] {
      const Inputs inputs{.tokens = ids.slice(0, first, count),
                          .positions = positions.slice(0, first, count),
                          .slots = slots.split_last(length_).slice(1, first, count),
                          .batch = {.query_offsets = query_offsets,
                                    .kv_lengths = kv_lengths,
                                    .tables = tables.split_last(num_pages).split_last(num_pages)},
                          .states = StateInputs::of(state.split_last(1))};
      decoder_->forward(inputs, *cache_, [] { return true; });
      const TensorView every_row = positions.slice(0, 0, count);
      decoder_->finish(every_row);
      ops_->gather_rows(decoder_->states(), every_row, trace.states.slice(0, first, count));
    });
    driver_->synchronize(*stream_);
    cache_->check_plans();
    require<Error>(keep_going_(), "probe: interrupted");
  }
  return trace;
}

std::vector<ops::Comparison> Probe::compare(const Trace& reference, const Trace& trial,
                                            std::span<const std::int32_t> targets) {
  check_tokens(targets);
  const std::int64_t rows = std::ssize(targets);
  for (const TensorView& states : {reference.states, trial.states}) {
    require(states.shape[0] >= rows && states.shape[1] == decoder_->states().shape[1] &&
                states.dtype == ops_->activation_dtype() && states.device == driver_->device(),
            "probe: a run of ", states, " is too short for ", rows, " targets, or another model's");
  }
  const device::Tensor ids = upload(targets);
  const device::Tensor logits(*driver_, DType::f32, {2, slab_rows, vocab_size_});
  const device::Allocation found = driver_->allocate(slab_rows * sizeof(ops::Comparison));
  std::vector<ops::Comparison> comparisons(rows);
  for (std::int64_t first = 0; first < rows; first += slab_rows) {
    const std::int64_t count = std::min(slab_rows, rows - first);
    const auto project = [&](const Trace& trace, int side) {
      const TensorView out = logits.select(0, side).slice(0, 0, count);
      decoder_->project(trace.states.slice(0, trace.states.shape[0] - rows + first, count), out);
      return out;
    };
    const TensorView expected = project(reference, 0);
    ops::compare(expected, &trial == &reference ? expected : project(trial, 1),
                 ids.slice(0, first, count), static_cast<ops::Comparison*>(found.get()), *stream_);
    driver_->copy(&comparisons[first], found.get(), count * sizeof(ops::Comparison), *stream_);
    driver_->synchronize(*stream_);
    require<Error>(keep_going_(), "probe: interrupted");
  }
  return comparisons;
}

std::vector<float> Probe::stored(int layer) const {
  require(cache_ && layer >= 0 && layer < std::ssize(needs_), "probe: no run has filled a layer ",
          layer);
  const auto* need = std::get_if<KvNeed>(&needs_[layer]);
  require(need != nullptr, "probe: layer ", layer, " has a state, and no keys or values");
  const TensorView keys = cache_->layer(layer).k;
  const int dim = need->head_dim;
  const int rows = 2 * need->all_kv_heads;
  const int num_pages = ceil_div(length_, page_size);
  // A page is [K and V, kv_heads, slots, head_dim], but other layers' pages may lie between two.
  const std::size_t slot_bytes = std::size_t{1} * dim * size_of(keys.dtype);
  const std::size_t page_bytes = slot_bytes * rows * page_size;
  std::vector<std::byte> copy(num_pages * page_bytes);
  for (int page = 0; page < num_pages; ++page) {
    driver_->copy(&copy[page * page_bytes], keys.select(0, first_pages_[layer] + page).data,
                  page_bytes, *stream_);
  }
  driver_->synchronize(*stream_);

  std::vector<float> values(std::int64_t{rows} * length_ * dim);
  float* next = values.data();
  for (int row = 0; row < rows; ++row) {
    for (int token = 0; token < length_; ++token, next += dim) {
      const int slot = row * page_size + token % page_size;
      convert(&copy[token / page_size * page_bytes + slot * slot_bytes], keys.dtype, next,
              DType::f32, dim);
    }
  }
  return values;
}

PerHead Probe::peaks(int layer) const {
  const std::vector<float> values = stored(layer);
  const auto& need = std::get<KvNeed>(needs_[layer]);
  const std::int64_t per_head = std::int64_t{length_} * need.head_dim;
  const int heads = need.all_kv_heads;
  PerHead peaks;
  for (int head = 0; head < 2 * heads; ++head) {
    float peak = 0;
    for (const float value : std::span(values).subspan(head * per_head, per_head)) {
      require<Error>(std::isfinite(value), "probe: layer ", layer, " has keys or values that are ",
                     "not finite; check the weights, or use bfloat16");
      peak = std::max(peak, std::abs(value));
    }
    (head < heads ? peaks.k : peaks.v).push_back(peak);
  }
  return peaks;
}

}  // namespace octavo::model
