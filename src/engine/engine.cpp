#include "engine/engine.h"

#include <exception>
#include <memory>
#include <optional>
#include <utility>

#include "core/check.h"
#include "engine/loop.h"

namespace octavo::engine {

Engine::Engine(const model::ModelSpec& model, const EngineConfig& config,
               const model::Checkpoint* checkpoint, const std::function<void()>& while_loading) {
  model::validate(model);
  validate(config, model);
  std::promise<Info> promise;
  std::future<Info> loaded = promise.get_future();
  thread_ = std::thread(&Engine::work, this, model, config, checkpoint, std::move(promise));
  try {
    do {
      if (while_loading) while_loading();
    } while (loaded.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready);
    info_ = loaded.get();
  } catch (...) {
    close();
    throw;
  }
  limits_ = {.vocab_size = model.vocab_size,
             .max_model_len = config.max_model_len,
             .token_capacity = info_.token_capacity};
}

void Engine::work(const model::ModelSpec& model, const EngineConfig& config,
                  const model::Checkpoint* checkpoint, std::promise<Info> loaded) {
  bool is_loaded = false;
  std::optional<Ranks> ranks;  // callers hear of a failure first: ending the ranks may take long
  try {
    ranks.emplace(model, config, checkpoint, [&] { return !mailbox_.is_closed(); });
    Loop loop(config, *ranks, mailbox_);
    weight_kinds_ = ranks->decoder().weights().kinds;
    saturations_ = ranks->saturations();
    experts_reached_ = ranks->decoder().experts_reached();
    loaded.set_value(ranks->info());
    is_loaded = true;
    loop.run();
  } catch (const std::exception& error) {
    mailbox_.close(concat("engine: stopped after a failure: ", error.what()));
    if (!is_loaded) loaded.set_exception(std::current_exception());
  }
}

void Engine::add(std::vector<Submission> submissions) {
  Mailbox::Requests requests;
  requests.reserve(submissions.size());
  for (Submission& submission : submissions) {
    requests.push_back(std::make_shared<Request>(std::move(submission), limits_));
  }
  mailbox_.add(requests);
}

std::vector<model::Counters::Pair> Engine::saturated() const {
  std::vector<model::Counters::Pair> total;
  for (const model::Counters& saturation : saturations_) {
    const auto layers = saturation.read();
    total.resize(layers.size());
    for (std::size_t i = 0; i < layers.size(); ++i) {
      total[i] = {total[i][0] + layers[i][0], total[i][1] + layers[i][1]};
    }
  }
  return total;
}

void Engine::close() {
  mailbox_.close("engine: it has been closed; make a new one");
  std::call_once(joined_, [&] { thread_.join(); });
}

}  // namespace octavo::engine
