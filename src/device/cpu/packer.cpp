#include "device/packer.h"

#include <cstring>
#include <utility>

namespace octavo::device {
namespace {

class CpuPacker final : public Packer {
 public:
  explicit CpuPacker(std::vector<Plane> planes) : planes_(std::move(planes)) {}

  Stream stream() const override { return {}; }
  void wait_for(Stream /*other*/) override {}

  void gather(std::span<const Parcel> parcels, std::byte* staging) override {
    move(parcels, staging, /*gathers=*/true);
  }

  void scatter(std::span<const Parcel> parcels, std::byte* staging) override {
    move(parcels, staging, /*gathers=*/false);
  }

 private:
  void move(std::span<const Parcel> parcels, std::byte* staging, bool gathers) const {
    for (const Parcel& parcel : parcels) {
      std::byte* staged = staging + parcel.offset;
      for (const Plane& plane : planes_) {
        const std::size_t bytes = plane.bytes / parcel.per_frame;
        std::byte* pooled = plane.data + parcel.index * bytes;
        std::memcpy(gathers ? staged : pooled, gathers ? pooled : staged, bytes);
        staged += bytes;
      }
    }
  }

  std::vector<Plane> planes_;
};

}  // namespace

std::unique_ptr<Packer> make_cpu_packer(std::vector<Plane> planes) {
  return std::make_unique<CpuPacker>(std::move(planes));
}

}  // namespace octavo::device
