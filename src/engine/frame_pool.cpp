#include "engine/frame_pool.h"

#include <algorithm>

#include "core/check.h"

namespace octavo::engine {

FrameId FramePool::allocate() {
  require<Error>(num_available() > 0, "frame_pool: all ", num_frames_, " frames are held");
  if (num_free() == 0 || (freed_.empty() && num_cached_ > spare_)) {
    const FrameId evicted = low_.oldest != none ? low_.oldest : high_.oldest;
    hold(evicted);
    frames_[evicted].worth = Worth::none;
    return evicted;
  }
  if (freed_.empty()) {
    freed_.push_back(static_cast<FrameId>(frames_.size()));
    frames_.emplace_back();
  }
  const FrameId frame = freed_.back();
  freed_.pop_back();
  frames_[frame].holders = 1;
  ++num_held_;
  return frame;
}

void FramePool::hold(FrameId frame) {
  Frame& record = frames_[frame];
  if (record.holders++ > 0) return;
  List& list = list_of(record.worth);
  (record.older == none ? list.oldest : frames_[record.older].newer) = record.newer;
  (record.newer == none ? list.newest : frames_[record.newer].older) = record.older;
  --num_cached_;
  ++num_held_;
}

void FramePool::keep(FrameId frame, Worth worth) {
  frames_[frame].worth = std::max(frames_[frame].worth, worth);
}

void FramePool::discard(FrameId frame) {
  hold(frame);
  frames_[frame].worth = Worth::none;
  release(frame);
}

void FramePool::release(FrameId frame) {
  Frame& record = frames_[frame];
  if (--record.holders > 0) return;
  --num_held_;
  if (record.worth == Worth::none) {
    freed_.push_back(frame);
    return;
  }
  List& list = list_of(record.worth);
  record.older = list.newest;
  record.newer = none;
  (list.newest == none ? list.oldest : frames_[list.newest].newer) = frame;
  list.newest = frame;
  ++num_cached_;
}

}  // namespace octavo::engine
