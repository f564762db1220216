// The runner's start: it loads the weights, sizes the cache and captures the graphs.

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "engine/capacity.h"
#include "engine/memory_budget.h"
#include "engine/runner.h"

namespace octavo::engine {
namespace {

/// How many rows of logits are held at once. A GPU gets enough to read the output head only once
/// for a full batch of decodes.
int slab_rows(const EngineConfig& config, int vocab_size) {
  const int max_logits = config.device.is_cuda() ? 1 << 27 : 1 << 23;
  const int decode_rows = config.max_running() * (1 + config.speculation.max_drafts);
  const int useful = std::min(config.token_budget(), std::max(decode_rows, 256));
  return std::clamp(max_logits / vocab_size, 1, useful);
}

model::CacheOptions cache_options(const EngineConfig& config, int num_frames) {
  const int decode_tokens = config.max_running() * (1 + config.speculation.max_drafts);
  const int sharing = std::min(config.token_budget(), decode_tokens);
  return {.formats = config.cache_formats,
          .num_frames = num_frames,
          .math = config.attention_math,
          .max_requests = config.max_running(),
          .max_tokens = config.token_budget(),
          .max_sharing_tokens = config.enable_prefix_caching ? sharing : 0,
          .batch_invariant = config.batch_invariant};
}

/// A recurrent layer's state has room to undo its drafts.
model::ModelSpec with_room_for_drafts(model::ModelSpec model, int drafts) {
  for (model::LayerSpec& layer : model.layers) {
    if (auto* delta = std::get_if<model::DeltaSpec>(&layer.mixer)) delta->shape.drafts = drafts;
  }
  return model;
}

/// A drafter may go past the positions that it was trained on: only its acceptance can suffer.
model::ModelSpec stretched(model::ModelSpec drafter, int positions) {
  for (model::RopeSpec& rope : drafter.ropes) {
    rope.max_positions = std::max(rope.max_positions, positions);
    if (rope.query_scales.empty()) continue;
    rope.query_scales.resize(ceil_div(rope.max_positions, rope.query_scale_period),
                             float{rope.query_scales.back()});
  }
  return drafter;
}

}  // namespace

Runner::Runner(const model::ModelSpec& model, const EngineConfig& config,
               device::Communicator& communicator, const model::Checkpoint* checkpoint,
               const model::KeepGoing& keep_going)
    : config_(config),
      driver_(device::open(config.device)),
      stream_(driver_->make_stream()),
      ops_(ops::make_ops(config.device, model.dtype, *stream_, config.batch_invariant)),
      communicator_(communicator),
      slab_rows_(slab_rows(config, model.vocab_size)) {
  // Whatever can be refused without the weights is refused before they load. A cache of one frame
  // shows whether attention takes this shape, and how much workspace it needs.
  const Speculation& speculation = config.speculation;
  const model::ModelSpec target = with_room_for_drafts(model, speculation.max_drafts);
  const std::vector<model::CacheNeed> needs = cache_needs(target, config, rank_.shard());
  const model::CacheLayout layout(needs, config.cache_formats, config.page_size,
                                  config.max_model_len);
  groups_ = layout.groups;
  host_ = pin_host_frames(config, layout, driver_, communicator_);
  const MemoryBudget budget(config, driver_->memory());
  communicator_.meet();  // ranks that share a device have all seen its memory unspent
  std::size_t weights = model::survey_weights(target, rank_.shard(), checkpoint);
  if (speculation.drafter) {
    weights += model::survey_weights(*speculation.drafter, rank_.shard(), speculation.checkpoint);
  }
  budget.check_weights(weights);
  seats_ = std::make_unique<Seats>(*driver_, *stream_, config, groups_, has_sampler());
  const std::size_t workspace =
      model::Cache(needs, layout, cache_options(config, 1), *driver_).workspace_bytes();

  load_decoders(target, checkpoint, keep_going);
  num_frames_ = static_cast<int>(communicator_.least(
      budget.count_frames(needs, weight_bytes() + activation_bytes() + workspace)));
  cache_ =
      std::make_unique<model::Cache>(needs, layout, cache_options(config, num_frames_), *driver_);
  if (host_) host_->attach(cache_->planes());
  if (draft_decoder_) {
    drafter_ = std::make_unique<Drafter>(Drafter::Parts{.config = config_,
                                                        .rank = rank_,
                                                        .seats = *seats_,
                                                        .header = inputs_->header(),
                                                        .target = *decoder_,
                                                        .decoder = *draft_decoder_,
                                                        .cache = *cache_,
                                                        .sampler = sampler_.get()});
  }
  if (config.device.is_cuda() && communicator_.size() > 1) {
    // NCCL connected when the group was made. This shows that its links work, outside a capture.
    communicator_.all_reduce(decoder_->states(), *stream_);
  }
  if (config.device.is_cuda() && !config.enforce_eager) capture(keep_going);
  driver_->synchronize(*stream_);
}

void Runner::load_decoders(const model::ModelSpec& model, const model::Checkpoint* checkpoint,
                           const model::KeepGoing& keep_going) {
  const std::optional<model::ModelSpec>& drafter = config_.speculation.drafter;
  const model::FusionSpec* head = drafter && drafter->fusion ? &*drafter->fusion : nullptr;
  model::Weights weights = model::load_weights(model, rank_, checkpoint, keep_going);
  model::Weights draft_weights;
  if (drafter) {
    draft_weights =
        model::load_weights(*drafter, rank_, config_.speculation.checkpoint, keep_going);
  }
  if (head != nullptr && head->borrows_embedding) draft_weights.embedding = weights.embedding;
  if (head != nullptr && head->borrows_head) draft_weights.head = weights.head;
  try {
    const model::DecoderLimits limits{.tokens = config_.token_budget(),
                                      .positions = config_.max_model_len,
                                      .logit_rows = slab_rows_};
    decoder_ = std::make_unique<model::Decoder>(model, std::move(weights), rank_, limits,
                                                model::DecoderRole{.reader = head});
    if (drafter) {
      const auto first_layer = static_cast<int>(model::cache_needs(model, {}).size());
      draft_decoder_ = std::make_unique<model::Decoder>(
          stretched(*drafter, limits.positions), std::move(draft_weights), rank_, limits,
          model::DecoderRole{.first_layer = first_layer});
    }
    inputs_ = std::make_unique<StepInputs>(driver_, config_, groups_);
    if (has_sampler()) allocate_sampler(model.vocab_size);
  } catch (const OutOfMemory&) {
    fail<OutOfMemory>("engine: ", config_.device, " has no room for a step of ",
                      config_.token_budget(),
                      " tokens; lower max_num_batched_tokens or max_model_len");
  }
}

void Runner::capture(const model::KeepGoing& keep_going) {
  layers_.capture(config_.token_budget(), keep_going);
  finish_.capture(config_.token_budget(), keep_going);
  if (drafter_) drafter_->capture(keep_going);
  if (has_sampler()) sampling_.capture(slab_rows_, keep_going);
}

Runner::~Runner() {
  try {
    driver_->synchronize(*stream_);  // queued work uses the memory that is about to be freed
  } catch (const Error&) {           // NOLINT(bugprone-empty-catch): a failed device runs nothing
  }
}

void Runner::allocate_sampler(int vocab_size) {
  sampler_ = std::make_unique<Sampler>(rank_, slab_rows_, vocab_size);
  const TensorView states = decoder_->states();
  saved_rows_ = device::Tensor(*driver_, states.dtype, {config_.max_running(), states.shape[1]});
  for (Download& download : downloads_) {
    download.samples = driver_->allocate_pinned(config_.token_budget() * sizeof(ops::Sample));
    download.seats = driver_->allocate_pinned(config_.max_running() * sizeof(ops::Seat));
    download.done = driver_->make_event();
  }
}

std::size_t Runner::weight_bytes() const {
  return decoder_->weights().bytes + (draft_decoder_ ? draft_decoder_->weights().bytes : 0);
}

std::size_t Runner::activation_bytes() const {
  std::size_t bytes = decoder_->activation_bytes() + seats_->bytes() + inputs_->bytes();
  if (draft_decoder_) bytes += draft_decoder_->activation_bytes();
  if (host_) bytes += host_->staging_bytes();
  if (sampler_) bytes += sampler_->bytes() + saved_rows_.bytes();
  return bytes;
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
          .weight_bytes = weight_bytes(),
          .activation_bytes = activation_bytes() + cache_->workspace_bytes(),
          .max_num_batched_tokens = config_.token_budget(),
          .max_drafts = config_.speculation.max_drafts,
          .num_host_pages = host_ ? host_->size() : 0,
          .host_bytes = host_ ? host_->bytes() : 0};
}

}  // namespace octavo::engine
