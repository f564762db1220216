#include "engine/pager.h"

#include <algorithm>
#include <utility>

#include "core/integer.h"

namespace octavo::engine {
namespace {

PageId last_entered(const Request& request) {
  return request.entered_pages > 0 ? request.pages[request.entered_pages - 1] : PageKey::no_parent;
}

}  // namespace

Pager::Pager(const EngineConfig& config, PoolSize size)
    : page_size_(config.page_size),
      caches_prefixes_(config.enable_prefix_caching),
      pool_(size),
      prefixes_(config.prefix_hash) {}

bool Pager::admit(Request& request, int max_tokens) {
  std::vector<PageId> cached = find_cached(request);
  const auto found = static_cast<int>(cached.size());
  const auto shared = std::ranges::count_if(cached, [&](PageId id) { return pool_.is_held(id); });
  if (ceil_div(request.length(), page_size_) - shared > pool_.num_available() ||
      request.length() - found * page_size_ > max_tokens) {
    return false;
  }
  for (const PageId page : cached) pool_.hold(page);
  request.pages = std::move(cached);
  request.entered_pages = found;
  request.scheduled = found * page_size_;
  return grow(request);
}

void Pager::skip_cached(Request& request) {
  if (request.scheduled != request.entered_pages * page_size_) return;
  for (const PageId page : find_cached(request)) {
    share(request, page);
    request.scheduled += page_size_;
  }
}

bool Pager::grow(Request& request) {
  while (std::ssize(request.pages) * page_size_ < request.length()) {
    if (pool_.num_available() == 0) return false;
    request.pages.push_back(pool_.allocate());
    prefixes_.forget(request.pages.back());
  }
  return true;
}

void Pager::enter(Request& request, int computed) {
  while (caches_prefixes_ && request.entered_pages < computed / page_size_) {
    const PageKey key = key_of(request, request.entered_pages, last_entered(request));
    if (const auto twin = prefixes_.find(key)) {
      share(request, *twin);
    } else {
      const PageId page = request.pages[request.entered_pages++];
      prefixes_.insert(key, page);
      pool_.keep(page);
    }
  }
}

void Pager::release(Request& request) {
  // Last to first, so that a prefix outlives its continuations.
  for (; !request.pages.empty(); request.pages.pop_back()) pool_.release(request.pages.back());
  request.entered_pages = 0;
  request.scheduled = 0;
}

PageKey Pager::key_of(const Request& request, int index, PageId parent) const {
  // The first page's salt reaches the others through their parents.
  return {.parent = parent,
          .tokens = std::span(request.tokens).subspan(index * page_size_, page_size_),
          .salt = index == 0 ? request.cache_salt : std::string_view()};
}

std::vector<PageId> Pager::find_cached(const Request& request) const {
  std::vector<PageId> found;
  if (!caches_prefixes_) return found;
  PageId parent = last_entered(request);
  for (int index = request.entered_pages; index < request.first_needed() / page_size_; ++index) {
    const auto page = prefixes_.find(key_of(request, index, parent));
    if (!page) break;
    parent = found.emplace_back(*page);
  }
  return found;
}

void Pager::share(Request& request, PageId page) {
  pool_.hold(page);
  pool_.release(std::exchange(request.pages[request.entered_pages++], page));
}

}  // namespace octavo::engine
