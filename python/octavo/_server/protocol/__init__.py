"""From a `Generation` to the engine's requests, and back to deltas. Nothing here does I/O."""
