#include "device/cuda/nccl.h"

#include <dlfcn.h>

#include <cstdlib>

#include "core/check.h"
#include "device/cuda/runtime.h"

namespace octavo::device::cuda {
namespace {

// Values of NCCL's enumerations.
constexpr int success = 0;
constexpr int in_progress = 7;
constexpr int uint8 = 1;
constexpr int float16 = 6;
constexpr int float32 = 7;
constexpr int bfloat16 = 9;
constexpr int sum = 0;

template <class Function>
void find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  require<DeviceError>(function != nullptr, "device: the installed NCCL has no ", name);
}

}  // namespace

Nccl::Nccl() {
  // The ranks are in one process, so NCCL's sockets need not face the network.
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  // By default NCCL connects each algorithm at its first use, which could be inside a graph's
  // capture, and after the cache has taken the memory that it needs.
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);
  void* library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);  // never closed: it has threads
  if (library == nullptr) {
    fail<DeviceError>("device: tensor parallelism needs NCCL, which cannot be opened (", dlerror(),
                      "); ", install_advice());
  }
  find(library, "ncclCommInitAll", init_all_);
  find(library, "ncclAllReduce", all_reduce_);
  find(library, "ncclAllGather", all_gather_);
  find(library, "ncclCommGetAsyncError", background_status_);
  find(library, "ncclCommAbort", abort_);
  find(library, "ncclGetErrorString", status_text_);
}

void Nccl::connect(Handle* handles, int count) const {
  check(init_all_(handles, count, nullptr), "device.connect");
}

void Nccl::all_reduce(Handle handle, const TensorView& tensor, cudaStream_t stream) const {
  const int type = tensor.dtype == DType::f32    ? float32
                   : tensor.dtype == DType::bf16 ? bfloat16
                                                 : float16;
  check(all_reduce_(tensor.data, tensor.data, tensor.elements(), type, sum, handle, stream),
        "device.all_reduce");
}

void Nccl::all_gather(Handle handle, const void* source, void* target, std::size_t bytes,
                      cudaStream_t stream) const {
  check(all_gather_(source, target, bytes, uint8, handle, stream), "device.all_reduce");
}

void Nccl::check_health(Handle handle) const {
  int status = success;
  check(background_status_(handle, &status), "device.all_reduce");
  if (status != in_progress) check(status, "device.all_reduce");
}

void Nccl::check(int status, const char* operation) const {
  if (status == success) return;
  fail<DeviceError>(operation, ": NCCL failed: ", status_text_(status));
}

}  // namespace octavo::device::cuda
