// Block 0 plans, while the others check the batch's page ids. The last to finish empties the plan
// if any request is malformed, and tells the host.

#include "attention/cuda/device_planner.h"

#include <algorithm>
#include <new>

#include "attention/cuda/block_threads.cuh"
#include "attention/planner.h"
#include "device/cuda/runtime.h"

namespace octavo::attention::cuda {
namespace {

using device::cuda::check;
using device::cuda::DeviceScope;

constexpr int threads = 512;
constexpr int most_checking_blocks = 64;
constexpr int ids_per_thread = 8;                      ///< that it keeps in flight
constexpr std::size_t most_shared_scratch = 96 << 10;  ///< every GPU from sm_80 on has this

/// All 0 between launches.
struct Tally {
  static constexpr unsigned fault = 1 << 16;

  unsigned arrivals;             ///< 1 for each finished block, and `fault` more if it found any
  unsigned requests_from_fault;  ///< the first malformed request, counted from the batch's end
};

/// The kernel only writes it while `is_full` is 0, and the host only reads it while it is 1.
struct Report {
  Fault fault = {};
  int is_full = 0;
};

struct PlanParams {
  PlannerModel model;
  BatchView batch;
  Piece* pieces;
  void* scratch;  ///< null for shared memory
  Tally* tally;
  Report* report;
};

/// The checking threads are dealt evenly among the requests. Returns whether this one found a
/// fault.
__device__ __forceinline__ bool check_requests(const PlanParams& p) {
  const BatchView& batch = p.batch;
  const int checkers = static_cast<int>(gridDim.x - 1) * threads;
  const int checker = static_cast<int>((blockIdx.x - 1) * threads + threadIdx.x);
  const int lanes = max(checkers / batch.requests, 1);
  for (int request = checker / lanes; request < batch.requests; request += checkers) {
    bool is_sound = !batch.check_lengths(request);
    if (is_sound) {
      const BatchView::Columns used = batch.columns_in_use(request);
      const std::int32_t* ids = batch.pages_of(request);
#pragma unroll ids_per_thread
      for (int column = used.begin + checker % lanes; column < used.end; column += lanes) {
        is_sound &= batch.is_page(ids[column]);
      }
      const int common = batch.common_columns(request);
      const std::int32_t* neighbours = common > 0 ? batch.pages_of(request - 1) : ids;
#pragma unroll ids_per_thread
      for (int column = checker % lanes; column < common; column += lanes) {
        is_sound &= ids[column] == neighbours[column];
      }
    }
    if (!is_sound) {
      atomicMax(&p.tally->requests_from_fault, batch.requests - request);
      return true;
    }
  }
  return false;
}

/// For one thread, once every block is done.
__device__ __forceinline__ void refuse(const PlanParams& p) {
  __threadfence();  // what the other blocks wrote is in place
  const auto from_fault = static_cast<int>(atomicExch(&p.tally->requests_from_fault, 0));
#pragma unroll 1
  for (int queue = 0; queue < p.model.queues(); ++queue) p.pieces[queue].rows = 0;
  volatile int& is_full = p.report->is_full;
  const bool has_room = is_full == 0;
  __threadfence_system();  // the host has read the fault before this one
  if (!has_room) return;
  p.report->fault = p.batch.check(p.batch.requests - from_fault);
  __threadfence_system();  // and finds this one whole
  is_full = 1;
}

__global__ void __launch_bounds__(threads) plan_kernel(const __grid_constant__ PlanParams p) {
  extern __shared__ __align__(16) std::byte shared_scratch[];
  __shared__ BlockThreads<threads>::Shared shared;
  bool found = false;
  if (blockIdx.x == 0) {
    const BlockThreads<threads> block(shared);
    Planner(block, p.model, p.batch, p.scratch != nullptr ? p.scratch : shared_scratch, p.pieces)
        .plan();
  } else {
    found = check_requests(p);
  }

  const unsigned own = __syncthreads_or(found) != 0 ? 1 + Tally::fault : 1;
  if (threadIdx.x > 0) return;
  __threadfence();  // the block's writes come before its arrival
  const unsigned arrivals = atomicAdd(&p.tally->arrivals, own) + own;
  if (arrivals % Tally::fault < gridDim.x) return;
  p.tally->arrivals = 0;
  if (arrivals >= Tally::fault) refuse(p);
}

int checking_blocks(const BatchView& batch) {
  if (batch.requests == 0) return 0;
  const std::int64_t ids = batch.form == BatchView::Form::table  ? batch.requests * batch.columns
                           : batch.form == BatchView::Form::list ? batch.extent
                                                                 : 0;
  const std::int64_t checkers = std::max<std::int64_t>(ids / ids_per_thread, batch.requests);
  return static_cast<int>(
      std::min<std::int64_t>(ceil_div(checkers, threads), most_checking_blocks));
}

std::int64_t words_for(std::size_t bytes) {
  return static_cast<std::int64_t>(ceil_div(bytes, sizeof(std::int32_t)));
}

}  // namespace

DevicePlanner::DevicePlanner(const device::Driver& driver, const PlannerModel& model,
                             int max_requests, int max_query_tokens)
    : model_(model),
      scratch_(driver, DType::i32,
               {words_for(PlannerScratch::bytes(model, max_requests, max_query_tokens))}),
      tally_(driver, DType::i32, {words_for(sizeof(Tally))}),
      report_(driver.allocate_pinned(sizeof(Report))) {
  new (report_.get()) Report;
  const auto stream = driver.make_stream();
  driver.fill(tally_.data, 0, tally_.bytes(), *stream);
  driver.synchronize(*stream);
  const DeviceScope scope(driver.device().index);
  check(cudaFuncSetAttribute(plan_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             most_shared_scratch),
        "attention: loading the planner");
}

void DevicePlanner::plan(const BatchView& batch, Piece* pieces, Stream stream) const {
  const std::size_t bytes = PlannerScratch::bytes(model_, batch.requests, batch.query_tokens);
  const bool fits = bytes <= most_shared_scratch;
  const PlanParams params{.model = model_,
                          .batch = batch,
                          .pieces = pieces,
                          .scratch = fits ? nullptr : scratch_.data,
                          .tally = tally_.as<Tally>(),
                          .report = static_cast<Report*>(report_.get())};
  const DeviceScope scope(tally_.device.index);
  plan_kernel<<<1 + checking_blocks(batch), threads, fits ? bytes : 0,
                device::cuda::native(stream)>>>(params);
  check(cudaGetLastError(), "attention.plan_on_device");
}

Fault DevicePlanner::take_fault() const {
  auto& report = *static_cast<Report*>(report_.get());
  if (__atomic_load_n(&report.is_full, __ATOMIC_ACQUIRE) == 0) return {};
  const Fault fault = report.fault;
  __atomic_store_n(&report.is_full, 0, __ATOMIC_RELEASE);
  return fault;
}

}  // namespace octavo::attention::cuda
