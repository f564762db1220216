"""The OpenAI-compatible server.

`protocol` turns bodies into work and deltas into bodies, `bridge` runs the work on the engine, and
neither knows of HTTP. `routes` answers an `exchange` with them, and `service` holds all that
together. `lifecycle` puts a service behind aiohttp, and `replica` behind Ray Serve.
"""
