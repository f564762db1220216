#include "device/group.h"

#include <algorithm>
#include <functional>

namespace octavo::device {
namespace {

/// Each rank sums one slice for all. The order is that of the ranks, whichever sums an element, so
/// its bits do not depend on the batch.
class CpuGroup final : public Group {
 public:
  using Group::Group;

 private:
  void sum(int rank, std::span<const TensorView> terms, Stream /*stream*/) override {
    const std::int64_t elements = terms[rank].elements();
    const std::int64_t begin = elements * rank / size();
    const std::int64_t count = elements * (rank + 1) / size() - begin;
    float* total = terms[0].as<float>() + begin;
    for (const TensorView& term : terms.subspan(1)) {
      std::transform(total, total + count, term.as<float>() + begin, total, std::plus());
    }
    for (const TensorView& term : terms.subspan(1)) {
      std::copy_n(total, count, term.as<float>() + begin);
    }
    meet_regardless();  // a rank that left early could free what another still writes
  }
};

}  // namespace

std::unique_ptr<Group> make_cpu_group(int size) { return std::make_unique<CpuGroup>(size); }

}  // namespace octavo::device
