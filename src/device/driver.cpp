#include "device/driver.h"

namespace octavo::device {

std::shared_ptr<const Driver> open(Device device) {
  return device.is_cuda() ? open_cuda(device.index) : open_cpu();
}

}  // namespace octavo::device
