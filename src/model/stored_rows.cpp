#include "model/stored_rows.h"

#include <algorithm>
#include <utility>

#include "core/check.h"

namespace octavo::model {

bool StoredRows::Run::is_whole_span() const {
  return std::ssize(places) == span.count && std::ranges::is_sorted(places);
}

StoredRows::StoredRows(const WeightSpec& spec, const Layout& layout)
    : layout_(layout), stack_(spec.is_stacked ? layout.experts : 0) {
  const std::size_t repeats = spec.is_stacked ? 1 : layout.experts;
  require(spec.tensors.size() % repeats == 0, "model: ", layout.experts,
          " experts cannot be stored in ", spec.tensors.size(), " tensors");
  const Sections& sections = layout.sections;
  const std::size_t tensors = spec.tensors.size() / repeats;
  require(tensors >= 1 && tensors <= sections.size(), "model: a weight of ", sections.size(),
          " sections cannot be stored in ", tensors, " tensors");
  const std::size_t in_first = sections.size() - tensors + 1;
  const auto turn_of = [&](std::size_t i) {
    return spec.is_interleaved && i < in_first ? sections[i].turn : sections[i].rows;
  };
  int stride = 0;
  for (std::size_t i = 0; i < in_first; ++i) {
    require(sections[i].rows == sections[0].rows / turn_of(0) * turn_of(i),
            "model: interleaved sections must take equal numbers of turns");
    stride += turn_of(i);
  }
  rows_ = {sections[0].rows / turn_of(0) * stride};
  for (std::size_t i = in_first; i < sections.size(); ++i) rows_.push_back(sections[i].rows);

  for (int expert = 0; expert < layout.experts; ++expert) {
    int first_row = 0;
    for (std::size_t i = 0; i < sections.size(); first_row += turn_of(i++)) {
      const std::size_t tensor = i < in_first ? 0 : i - in_first + 1;
      pieces_.push_back({.tensor = expert % repeats * tensors + tensor,
                         .section = &sections[i],
                         .expert = spec.is_stacked ? expert : 0,
                         .first_row = tensor == 0 ? first_row : 0,
                         .turn = turn_of(i),
                         .stride = stride});
    }
  }
}

std::vector<StoredRows::Run> StoredRows::runs(std::int64_t first, std::int64_t count) const {
  const int rows_each = rows_in_shares(layout_.sections);
  std::vector<Run> found;
  for (const std::int64_t end = first + count; first < end;) {
    const Piece* piece = &pieces_[first / rows_each * layout_.sections.size()];
    auto row = static_cast<int>(first % rows_each);
    while (row >= piece->section->share.count) row -= piece++->section->share.count;

    std::vector<int> places(std::min<std::int64_t>(end - first, piece->section->share.count - row));
    for (int& place : places) place = piece->stored_row(row++);
    const auto [lowest, highest] = std::ranges::minmax(places);
    for (int& place : places) place -= lowest;
    found.push_back({*piece, first, {lowest, highest - lowest + 1}, std::move(places)});
    first += std::ssize(found.back().places);
  }
  return found;
}

void require_alike(bool are_alike, const std::string& one, const std::string& other) {
  require(are_alike, "model.load: ", one, " and ", other,
          " are multiplied together, but not quantised alike; use a checkpoint in which they are");
}

}  // namespace octavo::model
