#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device/communicator.h"
#include "device/host_frames.h"
#include "engine/config.h"
#include "engine/drafter.h"
#include "engine/step_inputs.h"

namespace octavo::engine {

struct Info {
  std::string kernels;
  std::string device_name;
  model::CacheGroups groups;
  int num_pages = 0;  ///< frames, which are pages where all layers keep the same tokens
  std::int64_t token_capacity = 0;  ///< the longest request that the cache holds
  /// How many requests it holds at once, of that length or `max_model_len` if that is less.
  std::int64_t request_capacity = 0;
  std::size_t cache_bytes = 0;
  std::size_t weight_bytes = 0;
  std::size_t activation_bytes = 0;  ///< all other device memory; it does not grow with a prompt
  int max_num_batched_tokens = 0;
  int max_drafts = 0;
  int num_host_pages = 0;  ///< the host tier's frames
  std::size_t host_bytes = 0;
};

/// Owns one rank's share of the model, of any drafter and of the cache, and on rank 0 the sampler.
/// Runs steps in order, at most two ahead of `collect`. All ranks must construct, prepare and
/// launch together.
class Runner {
 public:
  /// Loads the model, with random weights if `checkpoint` is null, and sizes the cache.
  Runner(const model::ModelSpec& model, const EngineConfig& config,
         device::Communicator& communicator, const model::Checkpoint* checkpoint,
         const model::KeepGoing& keep_going);
  Runner(const Runner&) = delete;
  ~Runner();

  Info info() const;
  const model::Decoder& decoder() const { return *decoder_; }
  const model::Cache& cache() const { return *cache_; }

  /// Takes all that it needs from the step's requests, which may change afterwards.
  void prepare(const Step& step);
  /// Queues the prepared step; the CPU runs it. Returns false if `keep_going` cut it short, and
  /// there is then nothing to collect. Nor is there ever on a rank other than 0.
  ///
  /// A constrained step needs `before_sampling`. It is called once the layers are queued, and may
  /// call the next three.
  bool launch(const model::KeepGoing& keep_going,
              const std::function<void()>& before_sampling = {});
  /// Whether the device is still at work on those layers.
  bool is_running_layers() const { return !layers_done_->has_passed(); }
  /// Uploads the masks that came in time, and saves the rows whose masks did not.
  void settle_draws(const Step& step);
  /// Waits for the results of the oldest step. They last until the next `launch`.
  StepResults collect();

  // These two need a host tier. Another thread may call them, between steps.
  /// Queues a batch, which runs beside the later steps and after those that have been launched.
  void transfer(std::span<const device::Transfer> batch) { host_->queue(batch, *stream_); }
  std::int64_t count_finished_transfers() { return host_->count_finished(); }

 private:
  /// Where the host finds one step's results.
  struct Download {
    device::Allocation samples;
    device::Allocation seats;
    std::unique_ptr<device::Event> done;
    StepResults results;
  };

  struct Redraw {
    int row;
    int seat;
  };

  /// What `launch` needs of a step.
  struct Prepared {
    int rows = 0;
    int padded_rows = 0;
    int sampled_rows = 0;  ///< the same, unless the padding would spill past a slab
    int padded_tokens = 0;
    bool has_drafts = false;
    bool downloads_seats = false;
    std::vector<Redraw> redraws = {};
  };

  // In runner_loading.cpp, with the constructor and `info`.
  void load_decoders(const model::ModelSpec& model, const model::Checkpoint* checkpoint,
                     const model::KeepGoing& keep_going);
  void allocate_sampler(int vocab_size);
  void capture(const model::KeepGoing& keep_going);
  std::size_t weight_bytes() const;
  std::size_t activation_bytes() const;

  // The work of the three stages.
  bool queue_layers(int tokens, const model::KeepGoing& keep_going);
  /// What `queue_layers` leaves of the last layer.
  bool queue_finish(int rows, const model::KeepGoing& keep_going);
  /// The output head, the sampler, and the seats' new tokens.
  bool queue_sampler(int rows, const model::KeepGoing& keep_going);

  /// Rank 0's part after the layers.
  bool draw(const model::KeepGoing& keep_going, const std::function<void()>& before_sampling);
  /// Tells the other ranks how many drafts each seat has accepted.
  void share_acceptance();
  void copy_row(const TensorView& target, const TensorView& source);
  void queue_download();
  ops::SeatedStep seated(int tokens) const { return seats_->step(inputs_->header(), tokens); }
  bool has_sampler() const { return communicator_.rank() == 0; }

  EngineConfig config_;
  std::shared_ptr<const device::Driver> driver_;
  std::shared_ptr<const Stream> stream_;
  std::unique_ptr<ops::Ops> ops_;
  device::Communicator& communicator_;
  model::Rank rank_{*driver_, *stream_, *ops_, communicator_};
  int slab_rows_;  ///< of logits that are held at once
  std::unique_ptr<model::Decoder> decoder_;
  std::unique_ptr<model::Decoder> draft_decoder_;  ///< null without a drafting model
  model::CacheGroups groups_;
  int num_frames_ = 0;
  std::unique_ptr<model::Cache> cache_;
  std::unique_ptr<device::HostFrames> host_;  ///< null without a host tier
  std::unique_ptr<Seats> seats_;
  std::unique_ptr<StepInputs> inputs_;
  std::unique_ptr<Sampler> sampler_;
  std::unique_ptr<Drafter> drafter_;
  device::Tensor saved_rows_;  ///< [seats, hidden_size]: inputs of the output head
  std::array<Download, 2> downloads_;
  std::unique_ptr<device::Event> layers_done_ = driver_->make_event();
  Stage layers_{rank_, std::bind_front(&Runner::queue_layers, this)};
  Stage finish_{rank_, std::bind_front(&Runner::queue_finish, this)};
  Stage sampling_{rank_, std::bind_front(&Runner::queue_sampler, this)};
  Prepared step_;
  std::size_t launched_ = 0;
  std::size_t collected_ = 0;
};

}  // namespace octavo::engine
