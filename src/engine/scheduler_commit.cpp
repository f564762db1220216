// The scheduler's part after a step is launched: its masks, its samples and its time.

#include <algorithm>

#include "engine/scheduler.h"

namespace octavo::engine {
namespace {

using State = Request::State;

bool has_failed(const ops::Sample& sample) { return sample.token == ops::Sample::failed; }

Event failure_of(const Request& request) {
  return request.ending(FinishReason::error,
                        "engine: no token can be drawn: the logits are not finite "
                        "(try dtype bfloat16), or the options forbid every token");
}

/// The drafts that the request's next step, if that is in flight, will verify.
std::span<const std::int32_t> next_drafts(const Chunk& chunk, std::span<const ops::Seat> seats,
                                          int accepted) {
  if (chunk.request->pending <= 1) return {};
  const ops::Seat& seat = seats[chunk.seat];
  return std::span(seat.tokens)
      .subspan(accepted + 1, std::min(chunk.request->pending - 1, seat.proposed));
}

}  // namespace

void Scheduler::settle_masks(Step& step) {
  for (Chunk& chunk : step.chunks) {
    if (!chunk.is_constrained()) continue;
    Request& request = *chunk.request;
    if (!request.constraint->is_ready()) {
      postpone_draw(chunk);
    } else if (const auto failure = request.constraint->failure(0)) {
      report(request, request.ending(FinishReason::error, *failure));
    }
  }
}

void Scheduler::postpone_draw(Chunk& chunk) {
  Request& request = *chunk.request;
  chunk.saves_row = request.has_saved_row = true;
  chunk.draws = false;
  request.drop_placeholders(1 + chunk.drafts);
  request.scheduled -= chunk.drafts;
}

void Scheduler::commit(const Step& step, const StepResults& results) {
  ++totals_.steps;
  totals_.computed_tokens += step.tokens;
  events_.reserve(events_.size() + step.chunks.size());
  for (const Chunk& chunk : step.chunks) {
    Request& request = *chunk.request;
    if (request.state == State::finished) continue;  // a token past its end
    const auto own = results.samples.subspan(chunk.first_row, chunk.rows());
    if (std::ranges::any_of(own.first(chunk.scores), has_failed)) {
      report(request, failure_of(request));
      continue;
    }
    request.score_prompt(own.first(chunk.scores));
    if (chunk.draws) {
      take_draws(chunk, own.subspan(chunk.scores), results.seats);
    } else if (request.is_running()) {
      pager_.commit(request, chunk.is_decode ? request.known() : chunk.end);
    }
  }
}

void Scheduler::take_draws(const Chunk& chunk, std::span<const ops::Sample> draws,
                           std::span<const ops::Seat> seats) {
  Request& request = *chunk.request;
  const int accepted = ops::count_accepted(draws.data(), chunk.drafts);
  if (tuner_) count_drafts(chunk, draws, accepted);
  request.drop_placeholders(chunk.drafts - accepted);
  // A request that was preempted since has lost its pages, but keeps what it learnt.
  if (request.is_running()) request.scheduled -= chunk.drafts - accepted;
  for (int i = 0; i <= accepted; ++i) {
    if (has_failed(draws[i])) {
      const auto cause = request.constraint ? request.constraint->failure(i) : std::nullopt;
      return report(request,
                    cause ? request.ending(FinishReason::error, *cause) : failure_of(request));
    }
    Event event = request.accept(draws[i]);
    if (draws[i].draft != ops::Sample::no_draft) event.draft = draws[i].draft;
    event.draft_depth = i;
    const bool is_last = i == accepted || event.finish_reason;
    if (is_last && request.is_running()) pager_.commit(request, request.known() - 1);
    report(request, std::move(event));
    if (request.state == State::finished) return;
  }
  if (!request.constraint) return;
  request.constraint->take(accepted, draws[accepted].token, next_drafts(chunk, seats, accepted));
}

void Scheduler::count_drafts(const Chunk& chunk, std::span<const ops::Sample> draws, int accepted) {
  // The draw after the last verified draft also judges the proposal that was next.
  const bool is_next_right = draws[accepted].token == draws[accepted].draft;
  tuner_->note(*chunk.request, accepted + (is_next_right ? 1 : 0),
               std::min(accepted + 1, chunk.proposed));
  if (chunk.drafts == 0 || draws.front().draft == ops::Sample::no_draft) return;
  ++totals_.drafted_decodes;
  totals_.drafts += chunk.drafts;
  for (int depth = 0; depth < accepted; ++depth) ++totals_.accepted_drafts[depth];
}

void Scheduler::observe(const Step& step, double seconds) {
  if (tuner_) tuner_->learn(step, seconds);
  if (!pacer_) return;
  pacer_->learn(step, seconds);
  if (pacer_->is_beyond_help(step, seconds)) ++totals_.steps_too_slow;
}

void Scheduler::report(Request& request, Event event) {
  events_.push_back(std::move(event));
  if (!events_.back().finish_reason) return;
  release(request);
  queue_.remove(request);
  request.state = State::finished;
}

}  // namespace octavo::engine
