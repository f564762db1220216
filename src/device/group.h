#pragma once

#include <deque>
#include <exception>
#include <memory>
#include <span>
#include <vector>

#include "device/communicator.h"
#include "device/rendezvous.h"

namespace octavo::device {

/// The ranks of one model, and the way in which their tensors are summed. It must outlive the
/// graphs that have captured its sums.
class Group {
 public:
  explicit Group(int size);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  virtual ~Group() = default;

  int size() const { return static_cast<int>(members_.size()); }
  Communicator& member(int rank) { return members_[rank]; }

  /// Releases every thread and every device that waits for another rank. The sums that are still
  /// queued then give nonsense, so results count only if `throw_if_failed` returns after them.
  void fail(const std::exception_ptr& failure);
  bool has_failed() const { return rendezvous_.has_failed(); }
  void throw_if_failed() const { rendezvous_.throw_if_failed(); }

  // As `Rendezvous`'s.
  void meet() { rendezvous_.meet(); }
  void meet_regardless() { rendezvous_.meet_regardless(); }

 private:
  class Member final : public Communicator {
   public:
    Member(Group& group, int rank) : group_(group), rank_(rank) {}

    int rank() const override { return rank_; }
    int size() const override { return group_.size(); }
    void all_reduce(const TensorView& tensor, Stream stream) override;
    std::int64_t least(std::int64_t value) override { return group_.rendezvous_.meet(value); }

   private:
    Group& group_;
    int rank_;
  };

  /// Called on every rank's thread, once all have come. `terms` has each rank's tensor, and lasts
  /// until they meet again, which they must do before they return.
  virtual void sum(int rank, std::span<const TensorView> terms, Stream stream) = 0;
  virtual void release_devices() {}

  Rendezvous rendezvous_;
  std::deque<Member> members_;
  std::vector<TensorView> terms_;
};

/// Ranks that sum float32 tensors in the host's memory.
std::unique_ptr<Group> make_cpu_group(int size);
/// Rank r is on GPU r, and they sum through NCCL. Throws a `DeviceError` if that cannot be loaded.
/// If `is_ordered`, they add the ranks' terms in order, as the other groups do, which is slower.
std::unique_ptr<Group> make_nccl_group(int size, bool is_ordered = false);
/// Ranks that share GPU `index`, which NCCL refuses, and sum through its memory. That gains
/// nothing, but lets a machine with one GPU test a sharded model.
std::unique_ptr<Group> make_one_gpu_group(int index, int size);

}  // namespace octavo::device
