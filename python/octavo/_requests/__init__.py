"""A request's life: prompt, engine requests, events, then text and outputs.

Only `batch` waits for the engine; the rest does no I/O, and suits an event loop as well.
"""
