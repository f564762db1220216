#include "engine/runner.h"

namespace octavo::engine {

void Runner::prepare(const Step& step) {
  const int budget = config_.token_budget();
  step_ = {.rows = step.rows,
           .padded_rows = config_.padded(step.rows, budget),
           .sampled_rows = config_.padded(step.rows, slab_rows_),
           .padded_tokens = config_.padded(step.tokens, budget),
           .has_drafts = step.drafts > 0,
           .downloads_seats = step.proposers > 0 && step.is_constrained()};
  inputs_->upload(step, step_.padded_rows, *stream_);
  if (drafter_) drafter_->prepare(step);
  if (step.redraws == 0) return;
  for (const Chunk& chunk : step.chunks) {
    if (chunk.tokens() == 0) step_.redraws.push_back({chunk.first_row, chunk.seat});
  }
}

bool Runner::launch(const model::KeepGoing& keep_going,
                    const std::function<void()>& before_sampling) {
  bool launched = false;
  ops_->run_step([&] {
    const auto all_go_on = [&] { return communicator_.all(keep_going()); };
    if (step_.padded_tokens == 0) {  // the step only draws from saved rows
      ops_->begin_step(seated(0));
    } else if (!layers_.queue(step_.padded_tokens, all_go_on) ||
               !finish_.queue(step_.padded_rows, all_go_on)) {
      return;
    }
    communicator_.meet();  // no rank blocks in a CUDA call while another has yet to queue its sums
    launched = !has_sampler() || draw(keep_going, before_sampling);
    if (!step_.has_drafts && !drafter_) return;
    launched = communicator_.all(launched);
    if (!launched) return;
    share_acceptance();
    launched = !drafter_ || drafter_->launch(all_go_on);
    communicator_.meet();  // likewise
  });
  if (!launched || !has_sampler()) return false;
  queue_download();
  return true;
}

bool Runner::draw(const model::KeepGoing& keep_going,
                  const std::function<void()>& before_sampling) {
  for (const Redraw& redraw : step_.redraws) {
    copy_row(decoder_->states().select(0, redraw.row), saved_rows_.select(0, redraw.seat));
  }
  if (before_sampling) {
    layers_done_->record(*stream_);
    before_sampling();
  }
  return sampling_.queue(step_.sampled_rows, keep_going);
}

void Runner::settle_draws(const Step& step) {
  inputs_->upload_masks(step, *stream_);
  for (const Chunk& chunk : step.chunks) {
    if (!chunk.saves_row) continue;
    copy_row(saved_rows_.select(0, chunk.seat),
             decoder_->states().select(0, chunk.first_row + chunk.scores));
  }
}

void Runner::share_acceptance() {
  if (!step_.has_drafts || communicator_.size() == 1) return;
  const TensorView counts = seats_->accepted();
  if (!has_sampler()) driver_->fill(counts.data, 0, counts.elements() * sizeof(float), *stream_);
  communicator_.all_reduce(counts, *stream_);
}

void Runner::copy_row(const TensorView& target, const TensorView& source) {
  driver_->copy(target.data, source.data, source.elements() * size_of(source.dtype), *stream_);
}

bool Runner::queue_layers(int tokens, const model::KeepGoing& keep_going) {
  const ops::SeatedStep step = seated(tokens);
  ops_->begin_step(step);
  return decoder_->forward(seats_->model_inputs(step.arrays), *cache_, keep_going);
}

bool Runner::queue_finish(int rows, const model::KeepGoing& /*keep_going*/) {
  decoder_->finish(seats_->rows(seated(0).arrays, rows));
  return true;
}

bool Runner::queue_sampler(int rows, const model::KeepGoing& keep_going) {
  const ops::SeatedStep step = seated(rows);  // no more chunks draw than there are rows
  if (!sampler_->queue(*decoder_, step.arrays, rows, keep_going)) return false;
  if (rows > 0) ops_->end_step(step);
  return true;
}

void Runner::queue_download() {
  const auto fetch = [&]<class T>(const device::Allocation& target, const T* source, int count) {
    driver_->copy(target.get(), source, count * sizeof(T), *stream_);
    return std::span(static_cast<const T*>(target.get()), count);
  };
  const ops::SeatedStep step = seated(0);
  Download& download = downloads_[launched_++ % downloads_.size()];
  download.results = {.samples = fetch(download.samples, step.arrays.samples, step_.rows),
                      .seats = fetch(download.seats, step.seats.seats,
                                     step_.downloads_seats ? step.seats.count : 0)};
  download.done->record(*stream_);
}

StepResults Runner::collect() {
  const Download& download = downloads_[collected_++ % downloads_.size()];
  download.done->wait();
  cache_->check_plans();
  return download.results;
}

}  // namespace octavo::engine
