#pragma once

// Every measured number that planning rests on. Times are in nanoseconds.

#include <cstdint>

namespace octavo::attention {

/// How fast one kind of tile is computed while every multiprocessor is full.
struct Speed {
  float rate;     ///< bytes of a narrow tile, or operations of a wide one, in a nanosecond
  float start;    ///< as in `TileCost`
  float partial;  ///< likewise
};

/// How narrow and wide tiles get in each other's way.
struct Contention {
  /// Of wide tiles beside narrow ones: their reads wait longer, and the memory's power comes out of
  /// their clock.
  double wide_slowdown;
  double memory_slowdown;   ///< of narrow tiles' reads, since wide tiles read too
  double narrow_bus_share;  ///< that narrow tiles should try to fill beside wide ones
};

/// Hopper's narrow tiles, when they are so few that each has a queue to itself.
struct LoneTiles {
  float least_step;    ///< the shortest that a step takes, even if it reads few bytes
  float step_share;    ///< a step's time over `TileCost::step`, which is for a full multiprocessor
  float many_rows;     ///< a step of over eight rows takes so many times as long
  float drift;         ///< whole tiles read memory so many times as slowly as evenly cut ones
  float merge;         ///< the time that splitting them would add
  std::uint8_t depth;  ///< as in `Piece`. A longer prologue costs more than it hides
};

struct DeviceCosts {
  double bus_efficiency;  ///< the share of the memory's nominal rate that reads reach
  float memory_latency;   ///< of a read, when the bus is just full
  float join;             ///< for a tile of a cascade: meeting its rows' other levels
  /// `TileCost::serial_share` of a wide tile with few rows, whose splits merge it together.
  float few_rows_serial_share;
  float spare_queues;  ///< the share of Hopper's narrow queues that a full bus does not need
  Contention contention;
  LoneTiles lone;
  Speed mma_narrow;
  Speed mma_wide;
  Speed wgmma_narrow;
  Speed wgmma_wide;
  Speed wgmma_fp8_scores;  ///< a wide tile with `Math::fast`
  Speed wgmma_fp8;         ///< one that also sums its values in FP8
};

/// The only GPU that has been measured. Others rely on its ratios.
constexpr DeviceCosts h100 = {
    .bus_efficiency = 0.9,
    .memory_latency = 1900,
    .join = 2500,
    .few_rows_serial_share = 0.15F,
    .spare_queues = 0.1F,
    .contention = {.wide_slowdown = 1.15, .memory_slowdown = 1.08, .narrow_bus_share = 0.85},
    .lone = {.least_step = 490,
             .step_share = 0.6F,
             .many_rows = 1.45F,
             .drift = 1.08F,
             .merge = 2000,
             .depth = 2},
    .mma_narrow = {.rate = 26, .start = 3000, .partial = 200},
    .mma_wide = {.rate = 1200, .start = 6000, .partial = 2000},
    .wgmma_narrow = {.rate = 20, .start = 3000, .partial = 500},
    .wgmma_wide = {.rate = 5000, .start = 3800, .partial = 4500},
    .wgmma_fp8_scores = {.rate = 5800, .start = 3800, .partial = 4500},
    .wgmma_fp8 = {.rate = 6400, .start = 3800, .partial = 4500}};

}  // namespace octavo::attention
