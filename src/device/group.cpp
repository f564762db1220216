#include "device/group.h"

namespace octavo::device {

Group::Group(int size) : rendezvous_(size), terms_(size) {
  for (int rank = 0; rank < size; ++rank) members_.emplace_back(*this, rank);
}

void Group::fail(const std::exception_ptr& failure) {
  rendezvous_.fail(failure);
  release_devices();
}

void Group::Member::all_reduce(const TensorView& tensor, Stream stream) {
  group_.throw_if_failed();
  group_.terms_[rank_] = tensor;
  meet();
  group_.sum(rank_, group_.terms_, stream);
}

}  // namespace octavo::device
