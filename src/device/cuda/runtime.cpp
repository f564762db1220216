#include "device/cuda/runtime.h"

#include <dlfcn.h>

namespace octavo::device::cuda {
namespace {

/// Two functions of NVIDIA's driver, which the runtime has opened by the time they are needed.
struct Contexts {
  template <class Function>
  static Function* find(const char* name) {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    void* function = driver != nullptr ? dlsym(driver, name) : nullptr;
    require<DeviceError>(function != nullptr, "device: the driver has no ", name);
    return reinterpret_cast<Function*>(function);
  }

  bool has_one(int device) const {
    unsigned flags = 0;
    int is_active = 0;
    return get_state(device, &flags, &is_active) == 0 && is_active != 0;
  }

  using GetState = int(int device, unsigned* flags, int* is_active);
  using SetCurrent = int(void* context);
  GetState* get_state = find<GetState>("cuDevicePrimaryCtxGetState");
  SetCurrent* set_current = find<SetCurrent>("cuCtxSetCurrent");
};

const Contexts& contexts() {
  static const Contexts found;
  return found;
}

}  // namespace

DeviceScope::DeviceScope(int index) : index_(index) {
  check(cudaGetDevice(&previous_), "device.select");
  if (index_ == previous_) return;
  previous_has_context_ = contexts().has_one(previous_);
  check(cudaSetDevice(index_), "device.select");
}

DeviceScope::~DeviceScope() {
  if (index_ == previous_) return;
  if (previous_has_context_) {
    cudaSetDevice(previous_);
  } else {
    contexts().set_current(nullptr);  // selecting it would make one, of some 400 MiB
  }
}

const char* install_advice() {
  return CUDART_VERSION < 13000 ? "run pip install 'octavo[cuda12]'"
                                : "run pip install 'octavo[cuda]'";
}

}  // namespace octavo::device::cuda
