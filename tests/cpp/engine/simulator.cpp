#include "engine/simulator.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/integer.h"
#include "engine/neighbours.h"

namespace octavo::engine {
namespace {

std::uint64_t digest(std::uint64_t so_far, std::uint64_t next) { return random_bits(so_far, next); }

float logprob(std::uint64_t seen) { return -random_uniform(seen, 0); }

/// The row whose sample fails.
constexpr std::uint64_t poisoned_row = 0;

void write_mask(std::uint64_t answer, std::span<std::uint32_t> mask) {
  std::ranges::fill(mask, 0);
  for (int token = 0; token < Simulator::vocab_size; ++token) {
    if ((answer + token) % 3 != 0) mask[token / 32] |= 1U << (token % 32);
  }
}

class DigestGrammar final : public Grammar {
 public:
  DigestGrammar() { write_mask(0, mask_); }

  const Mask& first_mask() const override { return mask_; }
  std::unique_ptr<Matcher> start() const override { return std::make_unique<Place>(); }

 private:
  struct Place final : Matcher {
    void advance(std::int32_t token, std::span<std::uint32_t> mask) override {
      write_mask(answer = digest(answer, token), mask);
    }
    std::unique_ptr<Matcher> clone() const override { return std::make_unique<Place>(*this); }

    std::uint64_t answer = 0;
  };

  Mask mask_ = Mask(ceil_div(Simulator::vocab_size + 1, 32));
};

/// The simulator's `num_pages` counts frames, and so would make the seats' tables too short.
EngineConfig without_pages(EngineConfig config) {
  config.num_pages.reset();
  return config;
}

/// The search for common pages finds what a comparison of every page does.
void check_neighbours(const Step& step, const model::CacheGroups& groups) {
  if (groups.paged.front().window > 0) return;
  std::span<const PageId> before;
  for (const auto [index, common_pages] : line_up(step, groups)) {
    const Chunk& chunk = step.chunks[index];
    if (!chunk.is_decode || chunk.tokens() == 0) return;
    const std::span<const PageId> own = chunk.request->cache.tables.front().pages;
    EXPECT_EQ(common_pages, std::ranges::mismatch(own, before).in1 - own.begin());
    before = own;
  }
}

}  // namespace

Simulator::Simulator(const EngineConfig& config, model::CacheGroups groups, int spare,
                     int host_frames)
    : config_(config),
      groups_(std::move(groups)),
      capacity_(config, groups_, config.num_pages.value_or(0)),
      limits_{.vocab_size = vocab_size + 1,
              .max_model_len = config.max_model_len,
              .token_capacity = capacity_.max_tokens()},
      scheduler_(config, groups_, {.frames = config.num_pages.value_or(0), .spare = spare},
                 host_frames),
      seats_(*device::open_cpu(), {}, without_pages(config), groups_),
      inputs_(device::open_cpu(), config, groups_),
      layers_(groups_, config.num_pages.value_or(0)),
      host_(device::open_cpu(), host_frames, layers_.plane().bytes),
      saved_rows_(config.max_running()) {
  host_.attach({layers_.plane()});
}

std::shared_ptr<const Grammar> Simulator::grammar() { return std::make_shared<DigestGrammar>(); }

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
  scheduler_.note_transfers(host_.count_finished());
  Step next = scheduler_.schedule();
  check_accounts(next);
  check_neighbours(next, groups_);
  transfer();
  const std::vector<std::uint64_t> rows = run_layers(next);
  commit();
  settle_masks(next, rows);
  check_accounts(next);
  join(answers_, scheduler_.take_events());
  sample(rows);
  in_flight_ = std::move(next);
  return in_flight_;
}

void Simulator::finish() {
  for (int steps = 0; !scheduler_.idle() || !in_flight_.empty(); ++steps) {
    ASSERT_LT(steps, 100'000) << "the scheduler makes no progress";
    step();
  }
  EXPECT_EQ(stats().held_pages, 0);
  EXPECT_EQ(stats().held_host_pages, 0);

  PrefixTree tree = scheduler_.store().tree();
  CacheStore host(scheduler_.host_store(), tree);
  for (int frame = 0; frame < host_.size(); ++frame)
    ASSERT_NE(host.allocate_page(0, absent), absent);
  EXPECT_EQ(host.num_saved_states(), 0);
  CacheStore store(scheduler_.store(), tree);
  for (int frame = 0; frame < config_.num_pages; ++frame) {
    const bool is_checked = frame % (1 + config_.num_pages.value_or(0) / 8) == 0;
    if (is_checked) check_saved_states(store);
    ASSERT_NE(store.allocate_page(0, absent), absent);
  }
  EXPECT_EQ(store.num_saved_states(), 0);
  EXPECT_EQ(store.tree().size(), 0) << "nodes outlive their data";
}

std::vector<std::uint64_t> Simulator::run_layers(const Step& step) {
  inputs_.upload(step, step.rows, {});
  const ops::SeatedStep seated = seats_.step(inputs_.header(), step.tokens);
  ops_->begin_step(seated);
  const model::Inputs inputs = seats_.model_inputs(seated.arrays);
  const std::span tokens(inputs.tokens.as<std::int32_t>(), step.tokens);
  const std::vector<std::uint64_t> by_token = layers_.run(inputs);

  std::vector<std::uint64_t> rows(step.rows);
  for (int row = 0; row < step.rows; ++row) {
    const int i = seated.arrays.rows[row];
    if (i >= 0) rows[row] = tokens[i] == poison ? poisoned_row : by_token.at(i);
  }
  for (const Chunk& chunk : step.chunks) {
    if (chunk.tokens() == 0) rows[chunk.first_row] = saved_rows_.at(chunk.seat);
  }
  redraws_ += step.redraws;
  return rows;
}

void Simulator::transfer() {
  if (auto batch = scheduler_.take_transfers(); !batch.empty())
    batches_.push_back(std::move(batch));
  for (; !batches_.empty() && !is_transfer_late_(); batches_.pop_front()) {
    host_.queue(batches_.front(), {});
  }
}

void Simulator::commit() {
  if (in_flight_.empty()) return;
  scheduler_.commit(in_flight_, {samples_, seats_after_});
  if (seconds_) scheduler_.observe(in_flight_, seconds_(in_flight_));
}

void Simulator::settle_masks(Step& step, const std::vector<std::uint64_t>& rows) {
  const bool is_constrained = step.is_constrained();
  for (const auto& [id, request] : requests_) {
    Constraint* constraint = request->constraint.get();
    if (constraint != nullptr && !constraint->is_ready() && !is_late_()) constraint->update();
  }
  scheduler_.settle_masks(step);
  if (is_constrained) inputs_.upload_masks(step, {});
  for (const Chunk& chunk : step.chunks) {
    if (chunk.saves_row) saved_rows_.at(chunk.seat) = rows[chunk.first_row + chunk.scores];
  }
}

std::int32_t Simulator::draw(std::uint64_t seen, const ops::SampleRule& rule) const {
  const std::uint64_t noise = digest(digest(seen, rule.seed), rule.position);
  const bool is_usual = digest(noise, 0) % habit_.run != 0;
  const std::uint64_t wanted = is_usual ? rule.position % habit_.period : noise % vocab_size;
  for (int offset = 0; offset < vocab_size; ++offset) {
    const auto token = static_cast<std::int32_t>((wanted + offset) % vocab_size);
    if (ops::is_allowed(rule, token)) return token;
  }
  return ops::Sample::failed;
}

void Simulator::sample(const std::vector<std::uint64_t>& rows) {
  const ops::SeatedStep step = seats_.step(inputs_.header(), 0);
  const std::span samples(step.arrays.samples, rows.size());
  for (std::size_t row = 0; row < rows.size(); ++row) {
    const ops::SampleRule& rule = step.arrays.rules[row];
    samples[row].token = rule.given_token >= 0 ? rule.given_token : draw(rows[row], rule);
    samples[row].logprob = logprob(rows[row]);
    if (rows[row] == poisoned_row) samples[row].token = ops::Sample::failed;
  }
  ops_->end_step(step);
  samples_.assign(samples.begin(), samples.end());
  seats_after_.assign(step.seats.seats, step.seats.seats + step.seats.count);
}

Answer Simulator::expected(RequestId id) const {
  const Tokens& prompt = submissions_.at(id).prompt;
  const SamplingParams& params = submissions_.at(id).params;
  Answer answer;
  Tokens tokens = prompt;
  StandIn::Reference reference(groups_);
  const auto& grammar = submissions_.at(id).grammar;
  const std::unique_ptr<Matcher> matcher = grammar ? grammar->start() : nullptr;
  Mask mask = grammar ? grammar->first_mask() : Mask{};
  for (int next = 1; !answer.finish_reason; ++next) {
    const std::uint64_t seen = reference.row(tokens[next - 1]);
    if (next < std::ssize(prompt)) {
      if (params.prompt_logprobs) answer.prompt_logprobs.push_back({prompt[next], logprob(seen)});
      continue;
    }
    const ops::SampleRule rule{
        .seed = params.seed, .position = next, .allowed = grammar ? mask.data() : nullptr};
    const std::int32_t token = tokens.emplace_back(draw(seen, rule));
    if (matcher) matcher->advance(token, mask);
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
  const CacheStore& store = scheduler_.store();
  std::set<FrameId> held;
  int live = 0;
  for (const auto& [id, request] : requests_) {
    const Holdings& own = request->cache;
    for (int group = 0; group < std::ssize(own.tables); ++group) {
      const auto pages = std::span(own.tables[group].pages).subspan(own.tables[group].first);
      EXPECT_LE(std::ssize(pages), capacity_.max_pages(group));
      for (const PageId page : pages) held.insert(store.frame_of(group, page));
    }
    std::vector<StateId> states = {own.state, own.source};
    for (const StateInFlight& each : own.in_flight) states.push_back(each.state);
    for (const StateId state : states) {
      if (state != absent)
        held.insert(store.frames_of(state).begin(), store.frames_of(state).end());
    }
    live += request->state != Request::State::finished ? 1 : 0;
  }
  const Stats now = stats();
  EXPECT_EQ(now.free_pages + now.cached_pages + now.held_pages, config_.num_pages);
  EXPECT_EQ(now.held_pages, std::ssize(held));
  EXPECT_EQ(now.running + now.waiting, live);
  EXPECT_LE(now.running, config_.max_num_seqs);
  EXPECT_LE(step.tokens + step.redraws, config_.token_budget());
  check_host_accounts();
}

void Simulator::check_host_accounts() const {
  const CacheStore& store = scheduler_.host_store();
  std::set<FrameId> held;
  for (const auto& [id, request] : requests_) {
    const Holds& own = request->cache.on_host;
    for (int group = 0; group < std::ssize(own.pages); ++group) {
      for (const PageId page : own.pages[group]) held.insert(store.frame_of(group, page));
    }
    for (const StateId state : own.states) {
      held.insert(store.frames_of(state).begin(), store.frames_of(state).end());
    }
  }
  const Stats now = stats();
  EXPECT_EQ(now.free_host_pages + now.cached_host_pages + now.held_host_pages, host_.size());
  EXPECT_EQ(now.held_host_pages, std::ssize(held));
}

/// No state outlives a full page of its prefix.
void Simulator::check_saved_states(const CacheStore& store) const {
  if (store.num_saved_states() == 0 || groups_.paged.front().window > 0) return;
  const std::size_t size = groups_.page_size;
  for (const auto& [id, request] : requests_) {
    PageKey key{.salt = request->cache_salt};
    bool has_prefix = true;
    for (std::size_t first = 0; first + size <= request->tokens.size(); first += size) {
      key.tokens = std::span(request->tokens).subspan(first, size);
      key = {.parent = store.tree().find(key)};
      if (key.parent == absent) break;
      has_prefix &= store.page_at(key.parent, 0) != absent;
      EXPECT_TRUE(has_prefix || store.state_at(key.parent) == absent);
    }
  }
}

}  // namespace octavo::engine
