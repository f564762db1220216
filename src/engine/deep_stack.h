#pragma once

#include <cstddef>
#include <functional>

namespace octavo::engine {

/// Runs `work` on a new thread with that much stack, waits for it, and passes on what it throws.
/// Only the part of the stack that is used becomes resident.
void run_on_deep_stack(std::size_t bytes, const std::function<void()>& work);

}  // namespace octavo::engine
