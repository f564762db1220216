#include "engine/biases.h"

#include <algorithm>
#include <utility>

namespace octavo::engine {

Biases::Biases(const ByToken& biases) {
  std::vector<ops::TokenEdit> edits;
  edits.reserve(biases.size());
  for (const auto& [token, bias] : biases) edits.push_back({.token = token, .bias = bias});
  edits_ = std::make_shared<const std::vector<ops::TokenEdit>>(std::move(edits));
}

std::span<const ops::TokenEdit> Biases::edits() const {
  if (!edits_) return {};
  return *edits_;
}

std::optional<std::size_t> Biases::find(std::int32_t token) const {
  const auto all = edits();
  const auto found = std::ranges::lower_bound(all, token, {}, &ops::TokenEdit::token);
  if (found == all.end() || found->token != token) return std::nullopt;
  return found - all.begin();
}

}  // namespace octavo::engine
