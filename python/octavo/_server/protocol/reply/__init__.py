"""A chat reply's parts: reasoning, then content and tool calls.

`layout` says which parts a request allows and how its model marks them. From that, `grammar`
holds the model to them, and `parser` finds them in the text.
"""
