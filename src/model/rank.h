#pragma once

#include <functional>

#include "device/communicator.h"
#include "device/driver.h"
#include "model/shard.h"
#include "ops/ops.h"

namespace octavo::model {

/// Where one shard of a model runs. It owns nothing.
struct Rank {
  const device::Driver& driver;
  Stream stream;
  ops::Ops& ops;  ///< queues on `stream`
  device::Communicator& communicator;

  Shard shard() const { return {communicator.rank(), communicator.size()}; }
};

/// Asked between the parts of a long job, which is given up on false. All ranks must answer alike.
using KeepGoing = std::function<bool()>;

}  // namespace octavo::model
