"""The HTTP server.

Each of the `dialects` parses a body into a `Generation`, and renders its reply. `protocol` has
what they share, `bridge` runs the work on the engine, and none of these knows of HTTP. `routes`
and `answering` serve an `exchange` with them, and `service` holds all that together. `lifecycle`
puts a service behind aiohttp, `replica` behind Ray Serve, and `batch` between two files.
"""
