#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace octavo::engine {

using FrameId = std::int32_t;

struct PoolSize {
  int frames = 0;
  /// While more frames than this are cached, they are evicted before one never used is touched.
  int spare = std::numeric_limits<int>::max();
};

/// How likely it is that a frame's contents will be asked for again.
enum class Worth : std::uint8_t { none, low, high };

/// Counts who holds each frame of the cache. A frame is *held* by one or more requests, *cached*
/// (not held, but worth keeping until its room is needed) or *free*.
///
/// Frames that were never used cost nothing: they have no record here, and no resident memory.
class FramePool {
 public:
  explicit FramePool(PoolSize size) : num_frames_(size.frames), spare_(size.spare) {}

  int size() const { return num_frames_; }
  int num_free() const { return num_frames_ - num_cached_ - num_held_; }
  int num_cached() const { return num_cached_; }
  int num_held() const { return num_held_; }
  /// The frames with lower ids than this have been used.
  int num_used() const { return static_cast<int>(frames_.size()); }
  /// How many times `allocate` can be called.
  int num_available() const { return num_frames_ - num_held_; }
  bool is_held(FrameId frame) const { return frames_[frame].holders > 0; }

  /// Holds the frame freed last, else one never used, else a cached one: of those worth least, the
  /// one cached longest. The last two change places while more than `PoolSize::spare` are cached.
  FrameId allocate();
  /// Adds a holder to a held or cached frame.
  void hold(FrameId frame);
  /// Raises a held frame's worth, so that it is cached, not free, once its last holder releases it.
  void keep(FrameId frame, Worth worth);
  /// Makes a held or cached frame worth nothing.
  void discard(FrameId frame);
  void release(FrameId frame);

 private:
  static constexpr FrameId none = -1;

  struct Frame {
    int holders = 0;
    Worth worth = Worth::none;
    FrameId older = none;
    FrameId newer = none;
  };

  /// The cached frames of one worth form a list, in the order of their release.
  struct List {
    FrameId oldest = none;
    FrameId newest = none;
  };

  List& list_of(Worth worth) { return worth == Worth::low ? low_ : high_; }

  int num_frames_;
  int spare_;
  int num_cached_ = 0;
  int num_held_ = 0;
  std::vector<Frame> frames_;  ///< those used so far, by id
  std::vector<FrameId> freed_;
  List low_;
  List high_;
};

}  // namespace octavo::engine
