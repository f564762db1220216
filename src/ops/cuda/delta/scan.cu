// The sequential part of a long request's delta rule: a block takes one value head through the
// request's tiles. Columns of the state do not mix, so each warp keeps 16 of them in its
// accumulators. Everything is transposed, which makes each result the next product's left factor
// without leaving the registers.

#include "core/integer.h"
#include "device/cuda/launch.h"
#include "ops/cuda/delta/requests.cuh"
#include "ops/cuda/delta/squares.cuh"
#include "ops/cuda/delta/token.cuh"

namespace octavo::ops::cuda::delta {
namespace {

constexpr int warps = head_squares;
constexpr int threads = warps * warp_size;
constexpr int warp_tokens = tile_tokens / warps;
/// Beyond this many long requests, a block takes several. It bounds the blocks that find no work.
constexpr int most_requests_abreast = 16;

/// A tile's share of `Prepared`, with zeros beyond the request's end.
struct Stage {
  Tile<head_dim> queries;
  Tile<head_dim> keys;
  Tile<head_dim> values;
  Tile<2 * tile_tokens> triangles;
  Decays decays[tile_tokens];
};

/// qᵀS of a tile's tokens. The padding spreads a square's columns over the banks.
using Readouts = float[tile_tokens][head_dim + 4];

/// Tiles use the two of each in turn.
struct Shared {
  Stage stages[2];
  alignas(16) Readouts readouts[2];
};

static_assert(sizeof(Shared) <= 99 * 1024, "what a block may have on sm_86 and sm_89");

/// Starts to copy the first `count` of `rows`, and fills the rest of the tile with zeros.
template <int Width>
__device__ __forceinline__ void fetch(Tile<Width>& tile, const std::uint16_t* rows, int count) {
  constexpr int units = Tile<Width>::Layout::units;
#pragma unroll
  for (int i = 0; i < tile_tokens * units / threads; ++i) {
    const auto index = static_cast<int>(i * threads + threadIdx.x % threads);
    const bool exists = index / units < count;
    copy_async<Reuse::likely>(shared_address(tile.unit(index / units, index % units)),
                              reinterpret_cast<const uint4*>(rows) + (exists ? index : 0), exists);
  }
}

/// A block's work: one value head of one request.
struct Job {
  const DeltaRule& args;
  const Prepared& prepared;
  Chunk chunk;
  int head;
  int key_head;

  __device__ __forceinline__ void fetch_tile(int tile, Stage& stage) const {
    const int row = chunk.first_row + tile * tile_tokens;
    const int count = chunk.count - tile * tile_tokens;
    const std::int64_t own = head * args.out.shape[0] + row;
    const std::int64_t common = key_head * args.out.shape[0] + row;
    fetch(stage.queries, prepared.queries + common * head_dim, count);
    fetch(stage.keys, prepared.keys + common * head_dim, count);
    fetch(stage.values, prepared.values + own * head_dim, count);
    fetch(stage.triangles, prepared.triangles + own * 2 * tile_tokens, count);
    if (const auto token = static_cast<int>(threadIdx.x); token < tile_tokens) {
      copy_async<Reuse::likely>(shared_address(&stage.decays[token]),
                                prepared.decays + own + min(token, count - 1), token < count);
    }
    commit_copies();
  }
};

/// A warp's 16 columns of a matrix with a row for each of a tile's tokens, transposed.
struct Strip {
  Square squares[tile_squares] = {};

  /// Calls `visit(number, its token, its column among the warp's)` for each of the lane's.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int j = 0; j < tile_squares; ++j) {
#pragma unroll
      for (int i = 0; i < Square::size; ++i)
        visit(squares[j][i], j * square_side + Square::column(i), Square::row(i));
    }
  }

  /// Adds L × `other`, for the lower triangle L that starts `before` squares into `triangles`.
  template <DType Math>
  __device__ __forceinline__ void add_triangle_times(const Stage& stage, int before,
                                                     const Strip& other) {
#pragma unroll
    for (int j = 0; j < tile_squares; ++j) {
      const Fragment left = other.squares[j].rounded<Math>();
#pragma unroll
      for (int i = j; i < tile_squares; ++i)
        squares[i].add_product<Math>(left, stage.triangles.right_transposed(i, before + j));
    }
  }
};

/// A warp's 16 columns of a head's state, transposed.
template <DType Math>
class State {
 public:
  __device__ __forceinline__ void load(const Job& job) {
    const float* block = job.chunk.before(job.args.blocks);
    if (block == nullptr) return;
    for_each_stored(job, [&](float& number, Element at) { number = block[at.index]; });
    const DeltaJournal journal(job.args.shape, job.head, block);
#pragma unroll 1
    for (int update = 0; update < static_cast<int>(journal.size()); ++update) {
      for_each_stored(job, [&](float& number, Element at) {
        number = fmaf(journal.change(update)[at.column], journal.key(update)[at.row],
                      number * journal.decay(update));
      });
    }
  }

  __device__ __forceinline__ void store(const Job& job) {
    float* block = job.chunk.after(job.args.blocks);
    for_each_stored(job, [&](float number, Element at) { block[at.index] = number; });
    if (threadIdx.x == 0) DeltaJournal(job.args.shape, job.head, block).size() = 0;
  }

  /// Takes in one tile.
  __device__ __forceinline__ void advance(const Stage& stage, Readouts& out) {
    Strip errors;
    Strip readouts;
    multiply(stage, errors, readouts);  // K S and Q S
    errors.for_each([&](float& x, int token, int) { x *= -stage.decays[token].from_start; });
    readouts.for_each([&](float& x, int token, int) { x *= stage.decays[token].from_start; });
    add_values(stage, errors);

    Strip changes;
    changes.add_triangle_times<Math>(stage, 0, errors);               // U = T (V - K S)
    readouts.add_triangle_times<Math>(stage, tile_squares, changes);  // O = Q S + P U
    changes.for_each([&](float& x, int token, int) { x *= stage.decays[token].to_end; });
    update(stage, changes);  // S = S + Kᵀ U
    readouts.for_each(
        [&](float x, int token, int column) { out[token][own_warp() * square_side + column] = x; });
  }

 private:
  struct Element {
    int row;
    int column;
    int index;  ///< in a block
  };

  __device__ __forceinline__ void multiply(const Stage& stage, Strip& by_keys,
                                           Strip& by_queries) const {
#pragma unroll
    for (int depth = 0; depth < head_squares; ++depth) {
      const Fragment left = squares_[depth].template rounded<Math>();
#pragma unroll
      for (int j = 0; j < tile_squares; ++j) {
        by_keys.squares[j].add_product<Math>(left, stage.keys.right_transposed(j, depth));
        by_queries.squares[j].add_product<Math>(left, stage.queries.right_transposed(j, depth));
      }
    }
  }

  __device__ __forceinline__ static void add_values(const Stage& stage, Strip& strip) {
#pragma unroll
    for (int j = 0; j < tile_squares; ++j) {
      const Square values = Square::widened<Math>(stage.values.left_transposed(j, own_warp()));
#pragma unroll
      for (int i = 0; i < Square::size; ++i) strip.squares[j][i] += values[i];
    }
  }

  __device__ __forceinline__ void update(const Stage& stage, const Strip& changes) {
    const float decay = stage.decays[0].whole;
#pragma unroll
    for (Square& square : squares_) {
#pragma unroll
      for (float& number : square.values) number *= decay;
    }
#pragma unroll
    for (int depth = 0; depth < tile_squares; ++depth) {
      const Fragment left = changes.squares[depth].rounded<Math>();
#pragma unroll
      for (int j = 0; j < head_squares; ++j)
        squares_[j].template add_product<Math>(left, stage.keys.right(depth, j));
    }
  }

  /// Calls `visit(number, its Element)` for all but the padding.
  template <class Visit>
  __device__ __forceinline__ void for_each_stored(const Job& job, Visit visit) {
    // Pinned, or the 64 indices of the loads would be held in registers for the stores.
    const int height = pinned(job.args.shape.key_dim);
    const int width = pinned(job.args.shape.value_dim);
#pragma unroll
    for (int j = 0; j < head_squares; ++j) {
#pragma unroll
      for (int i = 0; i < Square::size; ++i) {
        const int row = j * square_side + Square::column(i);
        const int column = own_warp() * square_side + Square::row(i);
        if (row < height && column < width)
          visit(squares_[j][i], Element{row, column, (job.head * height + row) * width + column});
      }
    }
  }

  Square squares_[head_squares] = {};
};

/// The epilogue of a tile: a warp norms, gates and stores a few of its tokens.
template <DType Math>
class Epilogue {
 public:
  __device__ __forceinline__ explicit Epilogue(const Job& job)
      : chunk_(job.chunk),
        reader_(job.args.qkvz, Channels::of(job.args.shape, z_part, job.head)),
        writer_(job.args, job.head) {}

  /// Writes the tile before `tile`, if any, and starts to read this one's z.
  __device__ __forceinline__ void catch_up(int tile, const Readouts& previous) {
    if (tile > 0) write(tile - 1, previous);
    z_ = reader_.fetch<warp_tokens>([&](int i) { return row_of(tile, i); });
  }

 private:
  __device__ __forceinline__ void write(int tile, const Readouts& readouts) const {
    const auto own_row = [&](int i) { return row_of(tile, i); };
    Quad z[warp_tokens];
    reader_.finish(Math, z_, own_row, z);
#pragma unroll
    for (int i = 0; i < warp_tokens; ++i) {
      const Quad readout = Quad::at(&readouts[token_of(i)][lane_index() * Quad::size]);
      writer_.write(Math, own_row(i), readout, silu(z[i]),
                    tile * tile_tokens + token_of(i) < chunk_.count);
    }
  }

  __device__ __forceinline__ static int token_of(int i) { return own_warp() * warp_tokens + i; }

  /// Beyond the request's end, its last.
  __device__ __forceinline__ int row_of(int tile, int i) const {
    return chunk_.first_row + min(tile * tile_tokens + token_of(i), chunk_.count - 1);
  }

  Chunk chunk_;
  ChannelReader reader_;
  OutputWriter writer_;
  ChannelReader::Fetched<warp_tokens> z_ = {};
};

/// The old tail was last read by the kernel before. Of the value heads that share a query and a
/// key, the first stores their new one.
template <DType Math>
__device__ __forceinline__ void store_tail(const Job& job) {
  static_assert(most_short_tokens >= Tail::size, "nothing is left of the old tail");
  const DeltaShape& shape = job.args.shape;
  const int part = own_warp();
  if (part > v_part || (part < v_part && job.head % value_heads_per_key(shape) != 0)) return;
  const Channels channels = Channels::of(shape, part, job.head);
  const auto row_of = [&](int i) { return job.chunk.first_row + job.chunk.count - Tail::size + i; };
  Tail tail;
  ChannelReader(job.args.qkvz, channels).read(Math, row_of, tail.inputs);
  tail.store(shape, channels, job.chunk.after(job.args.blocks));
}

/// While the tensor cores work on one tile, the next is fetched and the one before is written.
template <DType Math>
__device__ __forceinline__ void scan(const Job& job, Shared& shared) {
  const int tiles = ceil_div(job.chunk.count, tile_tokens);
  job.fetch_tile(0, shared.stages[0]);
  State<Math> state;
  state.load(job);
  Epilogue<Math> epilogue(job);
  // Two warps share a tensor core. With opposite orders, one uses it while the other writes.
  const bool writes_first = group_index() == 0;
#pragma unroll 1
  for (int tile = 0; tile <= tiles; ++tile) {
    wait_for_copies<0>();
    // This tile's stage and the previous tile's readouts are whole, and the other two are free.
    __syncthreads();
    const int own = tile % 2;
    if (tile + 1 < tiles) job.fetch_tile(tile + 1, shared.stages[1 - own]);
    if (writes_first) epilogue.catch_up(tile, shared.readouts[1 - own]);
    if (tile < tiles) state.advance(shared.stages[own], shared.readouts[own]);
    if (!writes_first) epilogue.catch_up(tile, shared.readouts[1 - own]);
  }
  state.store(job);
  store_tail<Math>(job);
}

/// The grid is [value heads, long requests].
template <DType Math>
__global__ void __launch_bounds__(threads, 1)
    scan_kernel(const __grid_constant__ DeltaRule args, const __grid_constant__ Prepared prepared) {
  extern __shared__ __align__(128) std::byte scan_memory[];
  const auto head = static_cast<int>(blockIdx.x);
  const auto find = [&](int index) { return find_task(args, index, [](int) { return 1; }); };
  auto index = static_cast<int>(blockIdx.y);
  Task task = find(index);
  await_inputs_of(task);
  // The next request's first copies are safe: no stage is read after a scan's last barrier.
  for (; task.request >= 0; task = find(index += static_cast<int>(gridDim.y))) {
    scan<Math>({args, prepared, Chunk::of(args.requests, task.request), head,
                head / value_heads_per_key(args.shape)},
               *reinterpret_cast<Shared*>(scan_memory));
  }
}

}  // namespace

void scan_tiles(const DeltaRule& args, const Prepared& prepared, cudaStream_t stream) {
  const dim3 grid(args.shape.value_heads,
                  std::min(most_long_requests(args), most_requests_abreast));
  launch_early(args.out.dtype == DType::bf16 ? scan_kernel<DType::bf16> : scan_kernel<DType::f16>,
               {grid, threads, sizeof(Shared)}, stream, args, prepared);
}

}  // namespace octavo::ops::cuda::delta
