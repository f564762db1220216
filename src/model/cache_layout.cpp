#include "model/cache_layout.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "core/check.h"
#include "core/integer.h"

namespace octavo::model {
namespace {

/// Of each layer's state, and of each page where groups share the frames.
constexpr std::size_t alignment = 256;
/// A frame is the smallest that wastes at most this share of any group's bytes...
constexpr double tolerated_padding = 0.04;
/// ...among those of at most this many of the largest pages. A request's last frame is partly
/// empty, so large frames waste memory too.
constexpr std::size_t max_frame_multiple = 4;

/// What frames must hold.
struct Contents {
  std::vector<std::size_t> pages = {};  ///< the bytes of one page of each group
  std::size_t state = 0;                ///< the bytes of the largest layer's state
  std::size_t state_layers = 0;

  std::size_t states_in(std::size_t frame) const { return std::min(frame / state, state_layers); }

  /// The unused share of such frames, in the group that fills them worst.
  double padding(std::size_t frame) const {
    std::size_t least_used = frame;
    for (const std::size_t page : pages) least_used = std::min(least_used, frame / page * page);
    if (state_layers > 0) {
      const std::size_t parts = ceil_div(state_layers, states_in(frame));
      least_used = std::min(least_used, state * state_layers / parts);
    }
    return 1 - static_cast<double>(least_used) / static_cast<double>(frame);
  }

  std::size_t choose_frame() const {
    std::vector<std::size_t> sizes = pages;
    if (state_layers > 0) sizes.push_back(state);
    const std::size_t largest = std::ranges::max(sizes);
    std::set<std::size_t> frames;
    for (std::size_t multiple = 1; multiple <= max_frame_multiple; ++multiple) {
      for (const std::size_t size : sizes) frames.insert(round_up(multiple * largest, size));
    }
    return std::ranges::min(
        frames, {}, [&](std::size_t frame) { return std::max(padding(frame), tolerated_padding); });
  }
};

}  // namespace

CacheLayout::CacheLayout(const std::vector<CacheNeed>& needs,
                         const std::vector<CacheFormat>& formats, int page_size, int max_length)
    : groups{.page_size = page_size}, layers(needs.size()) {
  Contents contents;
  std::map<int, std::vector<std::size_t>> layers_by_window;
  std::vector<std::size_t> state_layers;
  for (std::size_t layer = 0; layer < needs.size(); ++layer) {
    if (const auto* need = std::get_if<KvNeed>(&needs[layer])) {
      layers_by_window[need->window < max_length ? need->window : 0].push_back(layer);
    } else {
      const std::size_t bytes = std::get<StateNeed>(needs[layer]).bytes;
      require(bytes > 0, "model: layer ", layer, " asks for a state of 0 bytes");
      contents.state = std::max(contents.state, round_up(bytes, alignment));
      state_layers.push_back(layer);
    }
  }
  require(!layers_by_window.empty(), "model: at least one layer must have keys and values");
  contents.state_layers = state_layers.size();

  // A state's layers go to different frames, which keeps frames small and leaves one plane.
  std::size_t planes = state_layers.empty() ? 0 : 1;
  for (const auto& group : layers_by_window) planes = std::gcd(planes, group.second.size());

  std::vector<std::vector<std::size_t>> page_bytes;  // [groups, planes]
  for (const auto& [window, members] : layers_by_window) {
    std::vector<std::size_t>& filled = page_bytes.emplace_back(planes);
    for (std::size_t i = 0; i < members.size(); ++i) {
      const std::size_t layer = members[i];
      layers[layer] = {.group = static_cast<int>(groups.paged.size()),
                       .plane = static_cast<int>(i % planes),
                       .offset = filled[i % planes]};
      filled[i % planes] += page_size * std::get<KvNeed>(needs[layer]).elements_per_token() *
                            size_of(formats[layer].dtype);
    }
    groups.paged.push_back({.window = window});
    contents.pages.push_back(std::reduce(filled.begin(), filled.end()));
  }

  const std::size_t frame = contents.choose_frame();
  plane_bytes.resize(planes);
  std::size_t common_multiple = 1;  // each group's pages are evenly spaced across frames
  for (std::size_t group = 0; group < page_bytes.size(); ++group) {
    const std::size_t pages = frame / contents.pages[group];
    groups.paged[group].pages_per_frame = static_cast<int>(pages);
    common_multiple = std::lcm(common_multiple, pages);
    for (std::size_t plane = 0; plane < planes; ++plane) {
      plane_bytes[plane] = std::max(plane_bytes[plane], pages * page_bytes[group][plane]);
    }
  }
  for (std::size_t i = 0; i < state_layers.size(); ++i) {
    const std::size_t each = contents.states_in(frame);
    const Place place{.group = static_cast<int>(i / each), .offset = i % each * contents.state};
    layers[state_layers[i]] = place;
    groups.state_parts = place.group + 1;
    plane_bytes[0] = std::max(plane_bytes[0], place.offset + contents.state);
  }
  if (groups.paged.size() == 1 && state_layers.empty()) return;
  for (std::size_t& bytes : plane_bytes) bytes = round_up(bytes, common_multiple * alignment);
}

std::size_t CacheLayout::frame_bytes() const {
  return std::reduce(plane_bytes.begin(), plane_bytes.end());
}

}  // namespace octavo::model
