#include "attention/backend.h"

#include <utility>

#include "attention/device_batch.h"

namespace octavo::attention {

int Backend::plan_on_device(const BatchView& batch, Stream stream) {
  const GatheredBatch gathered(batch);
  if (!fault_) fault_ = gathered.fault;
  plan(gathered.batch(), stream);
  return gathered.query_offsets.back();
}

Fault Backend::take_fault() { return std::exchange(fault_, {}); }

}  // namespace octavo::attention
