#include "device/host_frames.h"

#include <algorithm>
#include <utility>

#include "octavo/error.h"

namespace octavo::device {
namespace {

/// Large enough that PCIe is seldom idle, and small enough that a step's own uploads, which share
/// the copy engine, do not wait long behind a piece.
constexpr std::size_t piece_bytes = std::size_t{32} << 20;

bool is_store(const Transfer& transfer) { return transfer.direction == Transfer::Direction::store; }

}  // namespace

HostFrames::HostFrames(std::shared_ptr<const Driver> driver, int frames, std::size_t frame_bytes)
    : driver_(std::move(driver)),
      frames_(frames),
      frame_bytes_(frame_bytes),
      staging_bytes_(std::max(std::min(piece_bytes, bytes()), frame_bytes)),
      memory_(driver_->allocate_pinned(bytes())),
      staging_(driver_->allocate(staging_bytes_)) {}

HostFrames::~HostFrames() {
  try {
    if (packer_) driver_->synchronize(packer_->stream());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed device copies nothing
  }
}

void HostFrames::attach(const std::vector<Plane>& planes) {
  const Device device = driver_->device();
  packer_ = device.is_cuda() ? make_cuda_packer(device.index, planes) : make_cpu_packer(planes);
}

void HostFrames::queue(std::span<const Transfer> batch, Stream stream) {
  packer_->wait_for(stream);
  for (auto first = batch.begin(); first != batch.end();) {
    const auto end = std::find_if(first, batch.end(), [&](const Transfer& transfer) {
      return transfer.direction != first->direction;
    });
    queue_run({first, end});
    first = end;
  }
  unfinished_.emplace_back(driver_->make_event())->record(packer_->stream());
}

void HostFrames::queue_run(std::vector<Transfer> run) {
  // Neighbours on the host come together. Stores to one frame, which may overlap, keep their order.
  std::ranges::stable_sort(run, {},
                           [](const Transfer& each) { return each.on_host / each.per_frame; });
  for (std::span<const Transfer> rest = run; !rest.empty();) {
    const std::size_t most = std::min<std::size_t>(rest.size(), Packer::max_parcels);
    std::size_t count = 0;
    for (std::size_t bytes = 0; count < most; ++count) {
      bytes += bytes_of(rest[count]);
      if (bytes > staging_bytes_) break;
    }
    queue_piece(rest.first(count));
    rest = rest.subspan(count);
  }
}

void HostFrames::queue_piece(std::span<const Transfer> piece) {
  std::vector<Parcel> parcels;
  std::size_t offset = 0;
  for (const Transfer& each : piece) {
    parcels.push_back({.index = each.on_device, .per_frame = each.per_frame, .offset = offset});
    offset += bytes_of(each);
  }
  if (is_store(piece.front())) {
    packer_->gather(parcels, staging());
    cross(piece);
  } else {
    cross(piece);
    packer_->scatter(parcels, staging());
  }
}

void HostFrames::cross(std::span<const Transfer> piece) {
  const auto place_of = [&](const Transfer& transfer) {
    return static_cast<std::byte*>(memory_.get()) + transfer.on_host * bytes_of(transfer);
  };
  const bool stores = is_store(piece.front());
  std::byte* staged = staging();
  for (auto next = piece.begin(); next != piece.end();) {
    std::byte* hosted = place_of(*next);
    std::size_t bytes = 0;
    while (next != piece.end() && place_of(*next) == hosted + bytes) bytes += bytes_of(*next++);
    driver_->copy(stores ? hosted : staged, stores ? staged : hosted, bytes, packer_->stream());
    staged += bytes;
  }
}

std::int64_t HostFrames::count_finished() {
  for (; !unfinished_.empty() && unfinished_.front()->has_passed(); unfinished_.pop_front()) {
    ++finished_;
  }
  return finished_;
}

}  // namespace octavo::device
