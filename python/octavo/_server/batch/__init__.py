"""OpenAI's batch files, answered by the server's own routes.

`runner` takes each line of the `requests` through a `Service`, and appends it to the `results`.
"""
