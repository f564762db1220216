#pragma once

#include <cstdint>
#include <memory>

#include "model/weight_source.h"

namespace octavo::model {

/// What a feed works with in one step.
struct FeedPass {
  const Rank& rank;
  ops::Scratch& scratch;
  TensorView residual = {};  ///< as in `ops::Epilogue`
  TensorView presence = {};  ///< as in `ops::RoutedTokens`
  TensorView reached = {};   ///< likewise
};

/// One rank's share of the block that works on each token alone.
class Feed {
 public:
  virtual ~Feed() = default;

  /// The weights that it reads first, or null if they depend on the tokens.
  virtual const ops::Matrix* first_matrix() const = 0;
  /// For its input and for `run`.
  virtual ops::ScratchNeed need(const ops::Ops& ops, std::int64_t tokens) const = 0;
  /// The rank's term of the block's update. It is absent if it is in the residual already. The feed
  /// runs the norm that makes its `input`, since a router can fuse with that.
  virtual ops::Result run(const ops::Norm& input, const FeedPass& pass) const = 0;
  /// Whether `run` gives the whole update on every rank, rather than a term of it.
  virtual bool sums_over_ranks() const { return false; }
};

std::unique_ptr<Feed> make_feed(const FeedSpec& spec, int hidden_size, Shard shard,
                                WeightSource& source);

}  // namespace octavo::model
