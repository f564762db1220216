#include "engine/drafter.h"

#include <functional>

namespace octavo::engine {

Drafter::Drafter(const Parts& parts)
    : parts_(parts),
      is_head_(parts.decoder.weights().fusion.has_value()),
      follow_(parts.rank, std::bind_front(&Drafter::queue_follow, this)),
      first_pass_(parts.rank,
                  [this](int count, const auto& go_on) { return queue_pass(count, true, go_on); }),
      later_pass_(parts.rank, [this](int count, const auto& go_on) {
        return queue_pass(count, false, go_on);
      }) {}

void Drafter::capture(const model::KeepGoing& keep_going) {
  const EngineConfig& config = parts_.config;
  follow_.capture(config.token_budget(), keep_going);
  first_pass_.capture(config.max_proposers(), keep_going);
  if (config.speculation.max_drafts > 1) later_pass_.capture(config.max_proposers(), keep_going);
}

void Drafter::prepare(const Step& step) {
  const EngineConfig& config = parts_.config;
  // A model's first pass catches up with a proposer by itself.
  const bool all_propose = step.proposers == std::ssize(step.chunks) - step.redraws;
  tokens_ = all_propose && !is_head_ ? 0 : config.padded(step.tokens, config.token_budget());
  proposers_ = config.padded(step.proposers, config.max_proposers());
  passes_ = step.passes;
}

bool Drafter::launch(const model::KeepGoing& keep_going) {
  if (tokens_ > 0 && !follow_.queue(tokens_, keep_going)) return false;
  for (int pass = 0; pass < passes_; ++pass) {
    if (!(pass == 0 ? first_pass_ : later_pass_).queue(proposers_, keep_going)) return false;
  }
  return true;
}

bool Drafter::queue_follow(int tokens, const model::KeepGoing& keep_going) {
  const ops::SeatedStep step = parts_.seats.step(parts_.header, tokens);
  model::Inputs inputs = parts_.seats.model_inputs(step.arrays);
  if (is_head_) {
    inputs.tokens.data = parts_.seats.pass_arrays(0, 0).tokens;
    inputs.taps = parts_.target.taps();
    parts_.rank.ops.list_next_tokens(step, inputs.tokens.as<std::int32_t>());
  }
  return parts_.decoder.forward(inputs, parts_.cache, keep_going);
}

bool Drafter::queue_pass(int proposers, bool is_first, const model::KeepGoing& keep_going) {
  // A head has run a seat's newest token as it followed the step. A model has not, and may lack the
  // token before that too, since it never runs its last draft.
  const int width = !is_first ? 1 : is_head_ ? 0 : 2;
  const Seats& seats = parts_.seats;
  const ops::DraftPass pass{.step = seats.step(parts_.header, 0),
                            .arrays = seats.pass_arrays(proposers * width, proposers),
                            .is_first = is_first,
                            .width = width,
                            .lag = is_head_ ? 1 : 0};
  model::Decoder& decoder = parts_.decoder;
  parts_.rank.ops.begin_pass(pass);
  if (width > 0 && !decoder.forward(seats.model_inputs(pass.arrays), parts_.cache, keep_going))
    return false;
  decoder.finish(seats.rows(pass.arrays, proposers));
  if (parts_.sampler == nullptr) return true;
  parts_.sampler->queue(decoder, pass.arrays, proposers, [] { return true; });
  parts_.rank.ops.end_pass(pass);
  return true;
}

}  // namespace octavo::engine
