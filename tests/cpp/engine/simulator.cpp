#include "engine/simulator.h"

#include <algorithm>
#include <set>
#include <utility>

namespace octavo::engine {
namespace {

std::uint64_t digest(std::uint64_t so_far, std::uint64_t next) { return random_bits(so_far, next); }

std::int32_t draw(std::uint64_t seen, std::uint64_t seed, int position) {
  return static_cast<std::int32_t>(digest(digest(seen, seed), position) % Simulator::vocab_size);
}

float logprob(std::uint64_t seen) { return -random_uniform(seen, 0); }

}  // namespace

Simulator::Simulator(const EngineConfig& config, int spare_pages)
    : config_(config),
      limits_{.vocab_size = vocab_size + 1,
              .max_model_len = config.max_model_len,
              .token_capacity = config.num_pages.value_or(0) * config.page_size},
      scheduler_(config, {.pages = config.num_pages.value_or(0), .spare = spare_pages}),
      inputs_(device::open_cpu(), config.token_budget(), config.page_size),
      slots_(limits_.token_capacity) {}

void Simulator::add(const Submission& submission) {
  const auto request = std::make_shared<Request>(submission, limits_);
  submissions_[submission.id] = submission;
  requests_[submission.id] = request;
  scheduler_.add(request);
}

void Simulator::abort(RequestId id) {
  scheduler_.abort(*requests_.at(id));
  join(answers_, scheduler_.take_events());
}

const Step& Simulator::step() {
  Step next = scheduler_.schedule();
  check_accounts(next);
  std::vector<ops::Sample> samples = run(next);
  if (!in_flight_.empty()) scheduler_.commit(in_flight_, samples_);
  if (!in_flight_.empty() && seconds_) scheduler_.observe(in_flight_, seconds_(in_flight_));
  check_accounts(next);
  join(answers_, scheduler_.take_events());
  samples_ = std::move(samples);
  in_flight_ = std::move(next);
  return in_flight_;
}

void Simulator::finish() {
  for (int steps = 0; !scheduler_.idle() || !in_flight_.empty(); ++steps) {
    ASSERT_LT(steps, 100'000) << "the scheduler makes no progress";
    step();
  }
  EXPECT_EQ(stats().held_pages, 0);
}

std::vector<ops::Sample> Simulator::run(const Step& step) {
  inputs_.upload(step, step.tokens, step.rows, {});
  const model::Inputs inputs = inputs_.model_inputs(step.tokens);
  const attention::Batch batch = inputs_.batch();
  auto* tokens = inputs.tokens.as<std::int32_t>();
  std::vector<std::uint64_t> seen_by_token;
  for (std::size_t request = 0; request < batch.kv_lengths.size(); ++request) {
    const auto pages = batch.page_ids.subspan(batch.page_offsets[request]);
    // The index in the step that position 0 would have.
    const int origin = batch.query_offsets[request + 1] - batch.kv_lengths[request];
    std::uint64_t slot = 0;
    std::uint64_t seen = 0;
    for (int position = 0; position < batch.kv_lengths[request]; ++position) {
      const int i = origin + position;
      const bool is_new = i >= batch.query_offsets[request];
      if (is_new) {
        EXPECT_EQ(inputs.positions.as<std::int32_t>()[i], position);
        tokens[i] = ops::resolve_placeholder(tokens[i], samples_.data());
        slots_.at(inputs.slots.as<std::int64_t>()[i]) = digest(slot, tokens[i]);
      }
      const int size = config_.page_size;
      slot = slots_.at(pages[position / size] * size + position % size);
      seen = digest(seen, slot);
      if (is_new) seen_by_token.push_back(seen);
    }
  }

  std::vector<ops::Sample> samples(step.rows);
  for (int row = 0; row < step.rows; ++row) {
    const int i = inputs_.rows(step.rows).as<std::int32_t>()[row];
    const ops::SampleRule& rule = inputs_.rules()[row];
    const std::uint64_t seen = seen_by_token.at(i);
    samples[row].token =
        rule.given_token >= 0 ? rule.given_token : draw(seen, rule.seed, rule.position);
    samples[row].logprob = logprob(seen);
    if (tokens[i] == poison) samples[row].token = ops::Sample::failed;
  }
  return samples;
}

Answer Simulator::expected(RequestId id) const {
  const Tokens& prompt = submissions_.at(id).prompt;
  const SamplingParams& params = submissions_.at(id).params;
  Answer answer;
  Tokens tokens = prompt;
  std::uint64_t slot = 0;
  std::uint64_t seen = 0;
  for (int next = 1; !answer.finish_reason; ++next) {
    slot = digest(slot, tokens[next - 1]);
    seen = digest(seen, slot);
    if (next < std::ssize(prompt)) {
      if (params.prompt_logprobs) answer.prompt_logprobs.push_back({prompt[next], logprob(seen)});
      continue;
    }
    const std::int32_t token = tokens.emplace_back(draw(seen, params.seed, next));
    answer.tokens.push_back(token);
    if (params.logprobs) answer.logprobs.push_back({token, logprob(seen)});
    if (std::ranges::count(params.stop_token_ids, token) > 0) {
      answer.finish_reason = FinishReason::stop;
    } else if (std::ssize(answer.tokens) == params.max_tokens || next == limits_.token_capacity ||
               next + 1 == limits_.max_model_len) {
      answer.finish_reason = FinishReason::length;
    }
  }
  return answer;
}

void Simulator::check_accounts(const Step& step) const {
  std::set<PageId> held;
  int live = 0;
  for (const auto& [id, request] : requests_) {
    held.insert(request->pages.begin(), request->pages.end());
    live += request->state != Request::State::finished ? 1 : 0;
  }
  const Stats now = stats();
  EXPECT_EQ(now.free_pages + now.cached_pages + now.held_pages, config_.num_pages);
  EXPECT_EQ(now.held_pages, std::ssize(held));
  EXPECT_EQ(now.running + now.waiting, live);
  EXPECT_LE(now.running, config_.max_num_seqs);
  EXPECT_LE(step.tokens, config_.token_budget());
}

}  // namespace octavo::engine
