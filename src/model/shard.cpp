#include "model/shard.h"

#include <set>
#include <string>

#include "core/check.h"

namespace octavo::model {
namespace {

/// The sizes that ranks divide.
struct Sizes {
  std::set<int> heads;
  std::set<int> kv_heads;
  std::set<int> channels;

  void operator()(const AttentionSpec& attention) {
    heads.insert(attention.heads);
    kv_heads.insert(attention.kv_heads);
  }
  void operator()(const DeltaSpec& delta) { heads.insert(delta.shape.key_heads); }
  void operator()(const MlpSpec& mlp) { channels.insert(mlp.channels); }
  void operator()(const ExpertsSpec& experts) {
    channels.insert(experts.channels);
    if (experts.shared) (*this)(*experts.shared);
  }
  void operator()(const ParallelSpec& both) {
    (*this)(both.mlp);
    (*this)(both.experts);
  }

  bool suit(int ranks) const {
    const auto divides = [&](int size) { return size % ranks == 0; };
    return std::ranges::all_of(heads, divides) && std::ranges::all_of(channels, divides) &&
           std::ranges::all_of(kv_heads,
                               [&](int size) { return divides(size) || ranks % size == 0; });
  }
};

std::string join(const std::set<int>& numbers, const char* separator) {
  std::string text;
  for (const int number : numbers) text += concat(text.empty() ? "" : separator, number);
  return text;
}

}  // namespace

void validate_ranks(const ModelSpec& model, int ranks) {
  Sizes sizes;
  for (const LayerSpec& layer : model.layers) {
    std::visit(sizes, layer.mixer);
    std::visit(sizes, layer.feed);
  }
  if (sizes.suit(ranks)) return;
  std::set<int> suitable;
  for (int each = 1; each <= *sizes.heads.begin(); ++each) {
    if (sizes.suit(each)) suitable.insert(each);
  }
  fail("tensor_parallel_size is ", ranks, ", which cannot share ", join(sizes.heads, " or "),
       " heads, ", join(sizes.kv_heads, " or "), " KV heads and ", join(sizes.channels, " or "),
       " MLP channels equally; use one of ", join(suitable, ", "));
}

}  // namespace octavo::model
