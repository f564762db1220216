#include "engine/neighbours.h"

#include <algorithm>
#include <span>

namespace octavo::engine {
namespace {

using Pages = std::span<const PageId>;

/// A binary search. Requests share a page only through the prefix tree, and so share all the pages
/// before it too.
int count_common(Pages a, Pages b) {
  const Pages both = a.first(std::min(a.size(), b.size()));
  if (both.empty() || a.front() != b.front()) return 0;
  const auto is_common = [&](const PageId& page) { return page == b[&page - a.data()]; };
  return static_cast<int>(std::ranges::partition_point(both, is_common) - both.begin());
}

bool comes_before(Pages a, Pages b) {
  const int common = count_common(a, b);
  return common < std::ssize(b) && (common == std::ssize(a) || a[common] < b[common]);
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
