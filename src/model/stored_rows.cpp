#include "model/stored_rows.h"

#include <algorithm>
#include <utility>

#include "core/check.h"

namespace octavo::model {

std::vector<int> rows_of_tensors(const Sections& sections, std::size_t tensors) {
  require(tensors == 1 || tensors == sections.size(), "model: a weight of ", sections.size(),
          " sections cannot be stored in ", tensors, " tensors");
  std::vector<int> rows(tensors);
  for (std::size_t i = 0; i < sections.size(); ++i) rows[i % tensors] += sections[i].rows;
  return rows;
}

bool StoredRows::Run::is_whole_span() const {
  return std::ssize(places) == span.count && std::ranges::is_sorted(places);
}

StoredRows::StoredRows(const WeightSpec& spec, const Layout& layout)
    : layout_(layout), stack_(spec.is_stacked ? layout.experts : 0) {
  const std::size_t repeats = spec.is_stacked ? 1 : layout.experts;
  require(spec.tensors.size() % repeats == 0, "model: ", layout.experts,
          " experts cannot be stored in ", spec.tensors.size(), " tensors");
  rows_ = rows_of_tensors(layout.sections, spec.tensors.size() / repeats);
  const int sections = static_cast<int>(layout.sections.size());
  for (const Section& section : layout.sections) {
    require(!spec.is_interleaved || section.rows * sections == rows_.front(),
            "model: interleaved sections must be equal parts of one tensor");
  }
  for (int expert = 0; expert < layout.experts; ++expert) {
    int first_row = 0;
    for (int i = 0; i < sections; ++i) {
      pieces_.push_back({.tensor = expert % repeats * rows_.size() + i % rows_.size(),
                         .section = &layout.sections[i],
                         .expert = spec.is_stacked ? expert : 0,
                         .first_row = spec.is_interleaved ? i : first_row,
                         .stride = spec.is_interleaved ? sections : 1});
      if (rows_.size() == 1) first_row += layout.sections[i].rows;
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
