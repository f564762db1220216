#include "engine/neighbours.h"

#include <algorithm>
#include <cstring>
#include <span>

namespace octavo::engine {
namespace {

using Pages = std::span<const PageId>;

/// Any order of the ids will do, and that of their bytes is the quickest to find.
bool comes_before(Pages a, Pages b) {
  const int order = std::memcmp(a.data(), b.data(), std::min(a.size_bytes(), b.size_bytes()));
  return order != 0 ? order < 0 : a.size() < b.size();
}

int count_common(Pages a, Pages b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

}  // namespace

std::vector<Neighbour> line_up(const Step& step, const model::CacheGroups& groups) {
  std::vector<Neighbour> line(step.chunks.size());
  for (int i = 0; i < std::ssize(line); ++i) line[i].chunk = i;
  if (groups.paged.empty() || groups.paged.front().window > 0) return line;

  const auto pages_of = [&](const Neighbour& each) {
    return Pages(step.chunks[each.chunk].request->cache.tables.front().pages);
  };
  const auto is_decode = [&](const Neighbour& each) {
    return step.chunks[each.chunk].is_decode && step.chunks[each.chunk].tokens() > 0;
  };
  const std::span decodes(line.begin(), std::stable_partition(line.begin(), line.end(), is_decode));
  std::ranges::sort(decodes, comes_before, pages_of);
  for (std::size_t i = 1; i < decodes.size(); ++i) {
    decodes[i].common_pages = count_common(pages_of(decodes[i - 1]), pages_of(decodes[i]));
  }
  return line;
}

}  // namespace octavo::engine
