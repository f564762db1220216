#include "engine/runner.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "engine/capacity.h"
#include "engine/memory_budget.h"

namespace octavo::engine {
namespace {

/// How many rows of logits are held at once. A GPU gets enough to read the output head only once
/// for a full batch of decodes.
int slab_rows(const EngineConfig& config, int vocab_size) {
  const int max_logits = config.device.is_cuda() ? 1 << 27 : 1 << 23;
  const int useful = std::min(config.token_budget(), std::max(config.max_running(), 256));
  return std::clamp(max_logits / vocab_size, 1, useful);
}

model::CacheOptions cache_options(const EngineConfig& config, int num_frames) {
  const int sharing = std::min(config.token_budget(), 2 * config.max_running());  // drafts too
  return {.formats = config.cache_formats,
          .num_frames = num_frames,
          .math = config.attention_math,
          .max_requests = config.max_running(),
          .max_tokens = config.token_budget(),
          .max_sharing_tokens = config.enable_prefix_caching ? sharing : 0,
          .batch_invariant = config.batch_invariant};
}

}  // namespace

Runner::Runner(const model::ModelSpec& model, const EngineConfig& config,
               device::Communicator& communicator, const model::Checkpoint* checkpoint,
               const model::KeepGoing& keep_going)
    : config_(config),
      driver_(device::open(config.device)),
      stream_(driver_->make_stream()),
      ops_(ops::make_ops(config.device, model.dtype, *stream_, config.batch_invariant)),
      communicator_(communicator) {
  // Whatever can be refused without the weights is refused before they load. A cache of one frame
  // shows whether attention takes this shape, and how much workspace it needs.
  const model::Rank rank{*driver_, *stream_, *ops_, communicator_};
  const std::vector<model::CacheNeed> needs = model::cache_needs(model, rank.shard());
  const model::CacheLayout layout(needs, config.cache_formats, config.page_size,
                                  config.max_model_len);
  groups_ = layout.groups;
  host_ = pin_host_frames(config, layout, driver_, communicator_);
  const MemoryBudget budget(config, driver_->memory());
  communicator_.meet();  // ranks that share a device have all seen its memory unspent
  budget.check_weights(model::survey_weights(model, rank.shard(), checkpoint));
  seats_ = std::make_unique<Seats>(*driver_, config, groups_);
  const std::size_t workspace =
      model::Cache(needs, layout, cache_options(config, 1), *driver_).workspace_bytes();

  model::Weights weights = model::load_weights(model, rank, checkpoint, keep_going);
  try {
    const model::DecoderLimits limits{.tokens = config.token_budget(),
                                      .positions = config.max_model_len,
                                      .logit_rows = slab_rows(config, model.vocab_size)};
    decoder_ = std::make_unique<model::Decoder>(model, std::move(weights), rank, limits);
    inputs_ = std::make_unique<StepInputs>(driver_, config, groups_);
    if (has_sampler()) allocate_sampler(model.vocab_size);
  } catch (const OutOfMemory&) {
    fail<OutOfMemory>("engine: ", config.device, " has no room for a step of ",
                      config.token_budget(),
                      " tokens; lower max_num_batched_tokens or max_model_len");
  }

  num_frames_ = static_cast<int>(communicator_.least(
      budget.count_frames(needs, decoder_->weight_bytes() + activation_bytes() + workspace)));
  cache_ =
      std::make_unique<model::Cache>(needs, layout, cache_options(config, num_frames_), *driver_);
  if (host_) host_->attach(cache_->planes());
  if (config.device.is_cuda() && communicator_.size() > 1) {
    // NCCL connected when the group was made. This shows that its links work, outside a capture.
    communicator_.all_reduce(decoder_->states(), *stream_);
  }
  if (config.device.is_cuda() && !config.enforce_eager) {
    layer_graphs_ = capture(&Runner::queue_layers, config.token_budget(), keep_going);
    finish_graphs_ = capture(&Runner::queue_finish, config.token_budget(), keep_going);
    if (has_sampler()) {
      sampler_graphs_ =
          capture(&Runner::queue_sampler, static_cast<int>(logits_.shape[0]), keep_going);
    }
  }
  driver_->synchronize(*stream_);
}

Runner::~Runner() {
  try {
    driver_->synchronize(*stream_);  // queued work uses the memory that is about to be freed
  } catch (const Error&) {           // NOLINT(bugprone-empty-catch): a failed device runs nothing
  }
}

void Runner::allocate_sampler(int vocab_size) {
  logits_ = device::Tensor(*driver_, DType::f32, {slab_rows(config_, vocab_size), vocab_size});
  scratch_ = device::Tensor(*driver_, DType::f32, {logits_.shape[0], vocab_size});
  const TensorView states = decoder_->states();
  saved_rows_ = device::Tensor(*driver_, states.dtype, {config_.max_running(), states.shape[1]});
  const std::size_t bytes = config_.token_budget() * sizeof(ops::Sample);
  for (Download& download : downloads_) {
    download = {.pinned = driver_->allocate_pinned(bytes), .done = driver_->make_event()};
  }
}

std::size_t Runner::activation_bytes() const {
  const std::size_t common = decoder_->activation_bytes() + seats_->bytes() + inputs_->bytes() +
                             (host_ ? host_->staging_bytes() : 0);
  if (!has_sampler()) return common;
  return common + logits_.bytes() + scratch_.bytes() + saved_rows_.bytes();
}

Info Runner::info() const {
  const Capacity capacity(config_, groups_, num_frames_);
  const std::int64_t tokens = capacity.max_tokens();
  return {.kernels = cache_->kernels(),
          .device_name = driver_->name(),
          .groups = groups_,
          .num_pages = num_frames_,
          .token_capacity = tokens,
          .request_capacity =
              capacity.max_requests(std::min<std::int64_t>(tokens, config_.max_model_len)),
          .cache_bytes = cache_->bytes(),
          .weight_bytes = decoder_->weight_bytes(),
          .activation_bytes = activation_bytes() + cache_->workspace_bytes(),
          .max_num_batched_tokens = config_.token_budget(),
          .num_host_pages = host_ ? host_->size() : 0,
          .host_bytes = host_ ? host_->bytes() : 0};
}

void Runner::prepare(const Step& step) {
  const auto padded = [&](int count, std::int64_t limit) {
    return config_.device.is_cuda() ? bucket_of(count, static_cast<int>(limit)) : count;
  };
  rows_ = step.rows;
  padded_rows_ = padded(step.rows, config_.token_budget());
  sampled_rows_ = padded(step.rows, logits_.shape[0]);
  padded_tokens_ = padded(step.tokens, config_.token_budget());
  inputs_->upload(step, padded_rows_, *stream_);
  redraws_.clear();
  if (step.redraws == 0) return;
  for (const Chunk& chunk : step.chunks) {
    if (chunk.tokens() == 0) redraws_.push_back({chunk.first_row, chunk.seat});
  }
}

bool Runner::launch(const model::KeepGoing& keep_going,
                    const std::function<void()>& before_sampling) {
  bool launched = false;
  ops_->run_step([&] {
    const auto all_go_on = [&] { return communicator_.all(keep_going()); };
    if (padded_tokens_ == 0) {  // the step only draws from saved rows
      ops_->begin_step(seats_->step(inputs_->header(), 0));
    } else {
      if (!queue(&Runner::queue_layers, layer_graphs_, padded_tokens_, all_go_on)) return;
      if (!queue(&Runner::queue_finish, finish_graphs_, padded_rows_, all_go_on)) return;
    }
    communicator_.meet();  // no rank blocks in a CUDA call while another has yet to queue its sums
    if (!has_sampler()) return;
    restore_rows();
    if (before_sampling) {
      layers_done_->record(*stream_);
      before_sampling();
    }
    launched = queue(&Runner::queue_sampler, sampler_graphs_, sampled_rows_, keep_going);
  });
  if (launched) queue_download();
  return launched;
}

void Runner::restore_rows() {
  for (const Redraw& redraw : redraws_) {
    copy_row(decoder_->states().select(0, redraw.row), saved_rows_.select(0, redraw.seat));
  }
}

void Runner::settle_draws(const Step& step) {
  inputs_->upload_masks(step, *stream_);
  for (const Chunk& chunk : step.chunks) {
    if (!chunk.saves_row) continue;
    copy_row(saved_rows_.select(0, chunk.seat),
             decoder_->states().select(0, chunk.first_row + chunk.scores));
  }
}

void Runner::copy_row(const TensorView& target, const TensorView& source) {
  driver_->copy(target.data, source.data, source.elements() * size_of(source.dtype), *stream_);
}

Graphs Runner::capture(Stage stage, int limit, const model::KeepGoing& keep_going) {
  Graphs graphs;
  for (int count = 0; count < limit;) {
    require<Error>(keep_going(), "engine: interrupted");
    count = bucket_of(count + 1, limit);
    graphs[count] = driver_->capture(*stream_, [&] { (this->*stage)(count, [] { return true; }); });
  }
  return graphs;
}

bool Runner::queue(Stage stage, const Graphs& graphs, int count,
                   const model::KeepGoing& keep_going) {
  const auto graph = graphs.find(count);
  if (graph == graphs.end()) return (this->*stage)(count, keep_going);
  if (!keep_going()) return false;
  graph->second(*stream_);
  return true;
}

bool Runner::queue_layers(int tokens, const model::KeepGoing& keep_going) {
  ops_->begin_step(seats_->step(inputs_->header(), tokens));
  return decoder_->forward(seats_->model_inputs(tokens), *cache_, keep_going);
}

bool Runner::queue_finish(int rows, const model::KeepGoing& /*keep_going*/) {
  decoder_->finish(seats_->rows(rows));
  return true;
}

bool Runner::queue_sampler(int rows, const model::KeepGoing& keep_going) {
  for (std::int64_t first = 0; first < rows; first += logits_.shape[0]) {
    if (!keep_going()) return false;
    const std::int64_t count = std::min(logits_.shape[0], rows - first);
    const TensorView logits = logits_.slice(0, 0, count);
    decoder_->project(decoder_->states().slice(0, first, count), logits);
    ops_->sample(logits, scratch_.slice(0, 0, count), seats_->rules() + first,
                 seats_->samples() + first);
  }
  if (rows > 0) ops_->end_step(seats_->step(inputs_->header(), rows));
  return true;
}

void Runner::queue_download() {
  Download& download = downloads_[launched_++ % downloads_.size()];
  download.rows = rows_;
  driver_->copy(download.pinned.get(), seats_->samples(), download.rows * sizeof(ops::Sample),
                *stream_);
  download.done->record(*stream_);
}

std::span<const ops::Sample> Runner::collect() {
  const Download& download = downloads_[collected_++ % downloads_.size()];
  download.done->wait();
  cache_->check_plans();
  return {static_cast<const ops::Sample*>(download.pinned.get()), download.rows};
}

}  // namespace octavo::engine
