#include "engine/scheduler.h"

#include <algorithm>

#include "engine/prompt_shares.h"

namespace octavo::engine {

using State = Request::State;

Scheduler::Scheduler(const EngineConfig& config, const model::CacheGroups& groups, PoolSize size,
                     int host_frames)
    : config_(config), pager_(config, groups, size, host_frames), queue_(config, pager_) {
  if (config.target_itl_ms) pacer_.emplace(*config.target_itl_ms / 1e3);
  for (int seat = config.max_running() - 1; seat >= 0; --seat) free_seats_.push_back(seat);
}

void Scheduler::abort(Request& request) {
  if (request.state != State::finished) report(request, request.ending(FinishReason::abort));
}

Step Scheduler::schedule() {
  Step step;
  step.chunks.reserve(queue_.running().size());
  const std::optional<int> in_the_way = queue_.begin_round(totals_.steps);
  for (int count = in_the_way.value_or(0); count > 0; --count) preempt_last();
  if (config_.enable_chunked_prefill) {
    if (in_the_way) queue_.admit();
    schedule_decodes(step);
    if (!in_the_way) queue_.admit();
    schedule_chunks(step);
  } else {
    schedule_whole_prompts(step);
    if (step.empty()) schedule_decodes(step);
  }
  return step;
}

void Scheduler::schedule_decodes(Step& step) {
  const Queue::Requests& running = queue_.running();
  // NOLINTNEXTLINE(modernize-loop-convert): preemption shortens the list on the way
  for (std::size_t i = 0; i < running.size(); ++i) {
    Request& request = *running[i];
    if (request.state == State::prefilling) {
      pager_.skip_cached(request);
    } else if (request.length() == request.max_length || !request.expects_mask()) {
      continue;
    }
    while (request.is_running() && !pager_.grow(request)) {
      preempt_last();
      request.is_solitary |= running.empty();
    }
    if (request.state != State::decoding) continue;
    if (request.has_saved_row) {
      add_chunk(step, running[i], 0);
    } else if (pager_.runnable(request) > 0) {
      add_chunk(step, running[i], 1);
    }
  }
  step.decodes = step.tokens;
}

Queue::Requests Scheduler::running_prompts() const {
  Queue::Requests prompts;
  for (const auto& request : queue_.running()) {
    if (request->state == State::prefilling) prompts.push_back(request);
  }
  return prompts;
}

void Scheduler::schedule_chunks(Step& step) {
  for (const PromptShare& share : share_among(running_prompts(), step, config_, pager_, pacer_)) {
    add_chunk(step, share.request, share.tokens);
  }
}

void Scheduler::schedule_whole_prompts(Step& step) {
  int budget = config_.token_budget();
  // These were admitted earlier, and have waited for a transfer.
  for (const auto& request : running_prompts()) budget -= request->remaining();
  queue_.admit(budget);
  for (const auto& request : running_prompts()) {
    if (pager_.runnable(*request) > 0) add_chunk(step, request, request->remaining());
  }
}

void Scheduler::add_chunk(Step& step, const std::shared_ptr<Request>& request, int tokens) {
  const int begin = request->scheduled;
  if (!request->seat) {
    request->seat = free_seats_.back();
    free_seats_.pop_back();
  }
  Chunk& chunk = step.chunks.emplace_back();
  chunk.request = request;
  chunk.seat = *request->seat;
  chunk.is_decode = request->state == State::decoding;
  chunk.begin = begin;
  chunk.end = begin + tokens;
  chunk.first_row = step.rows;
  chunk.first_scored = request->scored;
  pager_.assign(chunk);
  chunk.scores = std::max(0, std::min(chunk.end, request->to_score) - request->scored);
  chunk.draws = chunk.end == request->length();
  step.tokens += chunk.tokens();
  step.rows += chunk.rows();
  request->scheduled = chunk.end;
  request->scored += chunk.scores;
  if (std::exchange(request->has_saved_row, false)) ++step.redraws;
  if (chunk.draws) {
    request->tokens.push_back(Request::placeholder);
    request->state = State::decoding;
  }
  if (!request->num_cached_tokens) count_hit(*request, begin);
}

void Scheduler::count_hit(Request& request, int begin) {
  request.num_cached_tokens = begin;
  request.queued = std::chrono::steady_clock::now() - request.arrival;
  const int on_device = begin - request.cache.from_host;
  totals_.prefix_queries += config_.enable_prefix_caching ? request.prompt_length : 0;
  totals_.prefix_hits += on_device;
  totals_.host_queries += host_store().pool().size() > 0 ? request.prompt_length - on_device : 0;
  totals_.host_hits += request.cache.from_host;
}

void Scheduler::preempt_last() {
  release(queue_.demote_last());
  ++totals_.preemptions;
}

void Scheduler::release(Request& request) {
  pager_.release(request);
  if (request.seat) free_seats_.push_back(*request.seat);
  request.seat.reset();
  request.has_saved_row = false;
}

void Scheduler::settle_masks(Step& step) {
  for (Chunk& chunk : step.chunks) {
    if (!chunk.is_constrained()) continue;
    Request& request = *chunk.request;
    if (!request.constraint->is_ready()) {
      postpone_draw(chunk);
    } else if (const auto& failure = request.constraint->failure()) {
      report(request, request.ending(FinishReason::error, *failure));
    }
  }
}

void Scheduler::postpone_draw(Chunk& chunk) {
  chunk.saves_row = chunk.request->has_saved_row = true;
  chunk.draws = false;
  chunk.request->tokens.pop_back();
}

void Scheduler::commit(const Step& step, std::span<const ops::Sample> samples) {
  ++totals_.steps;
  totals_.computed_tokens += step.tokens;
  events_.reserve(events_.size() + step.chunks.size());
  for (const Chunk& chunk : step.chunks) {
    Request& request = *chunk.request;
    if (request.state == State::finished) continue;  // a token past its end
    const auto own = samples.subspan(chunk.first_row, chunk.rows());
    if (std::ranges::count(own, ops::Sample::failed, &ops::Sample::token) > 0) {
      report(request, request.ending(FinishReason::error,
                                     "engine: no token can be drawn: the logits are not finite "
                                     "(try dtype bfloat16), or the options forbid every token"));
      continue;
    }
    // A request that was preempted since has lost its pages, but keeps what it learnt.
    if (request.state != State::waiting) pager_.commit(request, chunk.end);
    request.score_prompt(own.first(chunk.scores));
    if (chunk.draws) report(request, request.accept(chunk.end, own.back()));
  }
}

void Scheduler::observe(const Step& step, double seconds) {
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

Stats Scheduler::stats() const {
  Stats stats = totals_;
  stats.running = static_cast<int>(queue_.running().size());
  stats.waiting = queue_.num_waiting();
  stats.free_pages = store().pool().num_free();
  stats.cached_pages = store().pool().num_cached();
  stats.held_pages = store().pool().num_held();
  stats.saved_states = store().num_saved_states();
  stats.free_host_pages = host_store().pool().num_free();
  stats.cached_host_pages = host_store().pool().num_cached();
  stats.held_host_pages = host_store().pool().num_held();
  stats.host_stores = pager_.host().num_stores();
  stats.host_loads = pager_.host().num_loads();
  stats.host_waits = pager_.host().num_waits();
  return stats;
}

}  // namespace octavo::engine
