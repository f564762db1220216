#pragma once

// How a part of the model lays out a weight, and which share of it one rank takes.

#include <cstdint>
#include <span>
#include <vector>

#include "model/shard.h"

namespace octavo::model {

/// Rows that belong together, such as Q's.
struct Section {
  int rows = 0;
  Range share = {0, rows};
  /// Optional: within each head of this many rows, row i is the stored row `order[i]`.
  std::span<const int> order = {};
  int turn = 1;  ///< the rows that lie together, where it takes turns with other sections

  /// Where in the stored section a row of the share lies.
  int stored_row(int row) const {
    if (order.empty()) return share.begin + row;
    const int channel = row % static_cast<int>(order.size());
    return share.begin + row - channel + order[channel];
  }

  /// Whether `order` moves no row out of its block of so many.
  bool stays_within(int block) const {
    const auto period = static_cast<int>(order.size());
    if (period == 0 || block % period == 0) return true;
    for (int row = 0; row < period; ++row) {
      if (order[row] / block != row / block) return false;
    }
    return period % block == 0;
  }
};

using Sections = std::vector<Section>;

inline int rows_in_shares(const Sections& sections) {
  int rows = 0;
  for (const Section& section : sections) rows += section.share.count;
  return rows;
}

enum class Holder : std::uint8_t {
  shares,      ///< each rank has its own
  first_rank,  ///< whole
  every_rank,  ///< whole
};

struct Layout {
  Sections sections = {};
  int columns = 0;
  Range column_share = {0, columns};
  int experts = 1;
  Holder holder = Holder::shares;
  bool is_read_by_row = false;  ///< as an embedding or a router is, and not only by GEMMs

  /// Of the rank's share.
  ops::MatrixShape shape() const {
    return {.rows = rows_in_shares(sections), .columns = column_share.count, .experts = experts};
  }
  /// Whether each section's share is made of whole blocks of rows, whatever their order inside. The
  /// last block of a single matrix may be short.
  bool keeps_blocks() const {
    return std::ranges::all_of(sections, [&](const Section& section) {
      constexpr int block = ops::group_columns;
      const bool is_last = experts == 1 && &section == &sections.back();
      return section.share.begin % block == 0 && (is_last || section.share.count % block == 0) &&
             section.stays_within(block);
    });
  }
};

}  // namespace octavo::model
