#pragma once

// Turns the cuts of a line into linked pieces. Each piece works out its own place and its
// successor's, so all are written at once.

#include "attention/line.h"

namespace octavo::attention {

struct QueueWriter {
  Queues queues = {};
  const Cut* cuts = nullptr;  ///< [queues.count + 1], in order
  int key_step = 0;
  /// A queue that starts in the middle of a tile does that split last. Then all queues walk the
  /// keys from the start together, and later to the end together, and so share them in L2.
  bool aligns_walks = false;
  Piece* pieces = nullptr;
  int spare = 0;  ///< a piece that does not start a queue goes this far past its tile's number

  /// The queue that holds the tile's first step.
  OCTAVO_HOST_DEVICE int queue_of(int tile) const { return first_cut_past(tile, queues.count) - 1; }

  /// Writes one queue's part of a tile. `piece` comes as the whole tile.
  OCTAVO_HOST_DEVICE void write(int queue, int tile, Piece piece) const {
    const Cut from = cuts[queue];
    const Cut to = cuts[queue + 1];
    const bool continues = from.tile == tile && from.step > 0;
    if (to.tile == tile) piece.keys.end = piece.keys.begin + to.step * key_step;
    if (continues) piece.keys.begin += from.step * key_step;
    if (continues || to.tile == tile) {
      number_split(queue, continues ? first_cut_past(tile, queue) - 1 : queue, tile, piece);
    }

    const int last = to.step > 0 ? to.tile : to.tile - 1;
    const bool defers = aligns_walks && from.step > 0 && last > from.tile;
    const int head = from.tile + (defers ? 1 : 0);
    // The deferred split takes the spare place that the queue's head does not need.
    const int deferred = defers ? spare + head : Piece::none;
    if (tile < head) {
      pieces[deferred] = piece;
      return;
    }
    piece.next = tile < last ? spare + tile + 1 : deferred;
    pieces[tile == head ? queues.head_of(queue) : spare + tile] = piece;
  }

 private:
  /// The first cut, up to cut `most`, that lies past the tile's start.
  OCTAVO_HOST_DEVICE int first_cut_past(int tile, int most) const {
    return first_where(1, most, [&](int i) {
      return cuts[i].tile > tile || (cuts[i].tile == tile && cuts[i].step > 0);
    });
  }

  /// A tile's splits lie in neighbouring queues, from `first` on. Each cut has two partials to
  /// give, so those of different tiles never meet.
  OCTAVO_HOST_DEVICE void number_split(int queue, int first, int tile, Piece& piece) const {
    const int end =
        first_where(queue + 1, queues.count, [&](int i) { return cuts[i].tile > tile; });
    piece.splits = static_cast<std::int16_t>(end - first);
    piece.first_partial = static_cast<std::int16_t>(2 * first);
    piece.partial = static_cast<std::int16_t>(first + queue);
  }
};

}  // namespace octavo::attention
