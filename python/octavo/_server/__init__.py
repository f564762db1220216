"""The OpenAI-compatible server.

`protocol` turns bodies into work and deltas into bodies, `bridge` runs the work on the engine, and
neither knows of HTTP. `routes`, `exchange` and `lifecycle` put them behind aiohttp.
"""
