// The steps that every device builds from its own norm.

#include "ops/ops.h"

namespace octavo::ops {

Norm Ops::begin_norm(const Norm& args) {
  Norm rest = args;
  if (args.update_gains) {
    norm({.update = args.update, .gains = args.update_gains, .epsilon = args.epsilon},
         {args.update.elements});
    rest.update = {args.update.elements};
    rest.update_gains = {};
  }
  if (args.residual_factor != 1) {
    norm({.update = {args.residual}, .factor = args.residual_factor}, {args.residual});
    rest.residual_factor = 1;
  }
  return rest;
}

TensorView Ops::norm_for_routing(const Experts& experts, const RoutedTokens& tokens,
                                 Scratch& scratch) {
  const Norm& own = tokens.norm;
  if (!experts.router_gains) {
    if (own.residual) norm(own, {tokens.x});
    return tokens.x;
  }
  Norm for_router = own;  // It comes first, so it is the one that adds the update.
  for_router.gains = experts.router_gains;
  const TensorView input = scratch.plain(tokens.x.shape[0], tokens.x.shape[1]);
  norm(for_router, {input});
  norm({.residual = own.residual, .gains = own.gains, .epsilon = own.epsilon}, {tokens.x});
  return input;
}

}  // namespace octavo::ops
