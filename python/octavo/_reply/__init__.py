"""A reply's parts: reasoning, then text and tool calls. Nothing here knows a dialect of HTTP.

`syntaxes` says how a model marks each part, and `layout` which parts a request allows. From a
layout, `grammar` holds the model to them, and `parser` turns its text into `events`.
"""
