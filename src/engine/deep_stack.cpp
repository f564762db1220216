#include "engine/deep_stack.h"

#include <pthread.h>

#include <future>

#include "core/check.h"

namespace octavo::engine {

void run_on_deep_stack(std::size_t bytes, const std::function<void()>& work) {
  using Task = std::packaged_task<void()>;
  Task task(work);
  const auto run = [](void* pointer) -> void* {
    (*static_cast<Task*>(pointer))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_t thread = {};
  const bool started = pthread_attr_setstacksize(&attributes, bytes) == 0 &&
                       pthread_create(&thread, &attributes, run, &task) == 0;
  pthread_attr_destroy(&attributes);
  require<OutOfMemory>(started, "engine: cannot start a thread with ", bytes >> 20,
                       " MiB of stack");
  pthread_join(thread, nullptr);
  task.get_future().get();
}

}  // namespace octavo::engine
