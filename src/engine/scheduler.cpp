#include "engine/scheduler.h"

#include <algorithm>

#include "engine/prompt_shares.h"

namespace octavo::engine {

using State = Request::State;

Scheduler::Scheduler(const EngineConfig& config, const model::CacheGroups& groups, PoolSize size,
                     int host_frames)
    : config_(config), pager_(config, groups, size, host_frames), queue_(config, pager_) {
  if (config.target_itl_ms) pacer_.emplace(*config.target_itl_ms / 1e3);
  if (config.speculation.max_drafts > 0) tuner_.emplace(config);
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
  // For this step's drafts, and for those that a model then proposes.
  const int ahead = config_.speculation.max_drafts * (config_.speculation.drafter ? 2 : 1);
  Queue::Requests decodes;
  decodes.reserve(running.size());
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
      continue;
    }
    pager_.grow_ahead(request, ahead);
    if (pager_.runnable(request) > 0) decodes.push_back(running[i]);
  }
  add_decodes(step, decodes);
  step.decodes = step.tokens;
}

void Scheduler::add_decodes(Step& step, const Queue::Requests& decodes) {
  if (!tuner_ || decodes.empty()) {
    for (const auto& request : decodes) add_chunk(step, request, 1);
    return;
  }
  const int spare = config_.token_budget() - step.redraws - static_cast<int>(decodes.size());
  const DraftTuner::Choice choice = tuner_->choose(decodes, spare, !running_prompts().empty());
  for (std::size_t i = 0; i < decodes.size(); ++i) {
    const Request& request = *decodes[i];
    const int room = pager_.draft_room(request);
    // A grammar's masks follow the drafts only if those are scheduled before the masks are begun.
    const int proposed = request.constraint && request.pending == 0 ? 0 : request.proposed;
    const int drafts = std::min({choice.drafts[i], proposed, room});
    int proposals = step.proposers < config_.max_proposers() ? choice.proposals : 0;
    if (config_.speculation.drafter) proposals = std::min(proposals, room - drafts);
    add_chunk(step, decodes[i], 1 + drafts, drafts, proposals);
  }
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

void Scheduler::add_chunk(Step& step, const std::shared_ptr<Request>& request, int tokens,
                          int drafts, int proposals) {
  const int begin = request->scheduled;
  if (!request->seat) {
    request->seat = free_seats_.back();
    free_seats_.pop_back();
  }
  Chunk& chunk = step.chunks.emplace_back();
  chunk.request = request;
  chunk.seat = *request->seat;
  chunk.is_decode = request->state == State::decoding;
  chunk.unknown = request->pending;
  chunk.begin = begin;
  chunk.end = begin + tokens;
  chunk.drafts = drafts;
  chunk.proposed = std::exchange(request->proposed, proposals);
  chunk.proposals = proposals;
  chunk.first_row = step.rows;
  chunk.first_scored = request->scored;
  pager_.assign(chunk);
  chunk.scores = std::max(0, std::min(chunk.end, request->to_score) - request->scored);
  chunk.draws = chunk.end - drafts == request->length();
  if (!chunk.is_decode) {
    const int remembered = std::exchange(request->cache.remembered, chunk.end);
    chunk.skipped = std::min(begin - remembered, config_.history_size());
  }
  step.tokens += chunk.tokens();
  step.rows += chunk.rows();
  step.drafts += drafts;
  step.proposers += proposals > 0 ? 1 : 0;
  if (config_.speculation.drafter) step.passes = std::max(step.passes, proposals);
  request->scheduled = chunk.end;
  request->scored += chunk.scores;
  if (std::exchange(request->has_saved_row, false)) ++step.redraws;
  if (chunk.draws) {
    request->add_placeholders(1 + drafts);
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
