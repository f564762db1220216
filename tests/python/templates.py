"""Chat templates of our own, each with the habits of a family's. `<s>` and `</s>` are special."""

# It knows four roles and passes over any other. It keeps thoughts only since the user last spoke,
# and takes a call's arguments as an object or as text.
LIKE_QWEN = """\
{% set asked = namespace(at=-1) %}
{% for m in messages %}{% if m.role == "user" %}{% set asked.at = loop.index0 %}{% endif %}
{% endfor %}
{% for tool in tools or () %}<s>tool {{ tool | tojson }}</s>{% endfor %}
{% for m in messages %}
  {% if m.role in ("system", "user") %}<s>{{ m.role }} {{ m.content }}</s>
  {% elif m.role == "tool" %}<s>user <result>{{ m.content }}</result></s>
  {% elif m.role == "assistant" %}<s>assistant {{ "" -}}
    {% if loop.index0 > asked.at and m.reasoning_content %}
<think>{{ m.reasoning_content }}</think>
    {% endif %}
{{ m.content.split("</think>")[-1] -}}
    {% for f in m.tool_calls | map(attribute="function") %}
<tool_call>{{ f.name }} {{ f.arguments if f.arguments is string else f.arguments | tojson -}}
</tool_call>
    {% endfor %}</s>
  {% endif %}
{% endfor %}
{% if add_generation_prompt %}<s>assistant {% endif %}{{ prefill }}"""

# It trims text, refuses several calls in a message, and shows no text beside a call.
LIKE_LLAMA = """\
{% for tool in tools or () %}<s>tool {{ tool | tojson }}</s>{% endfor %}
{% for m in messages %}
  {% if "tool_calls" in m %}
    {% if m.tool_calls | length != 1 %}{{ raise_exception("One call at a time") }}{% endif %}
    {% set f = m.tool_calls[0].function %}
<s>assistant {{ f.name }} {{ f.arguments | tojson }}</s>
  {% elif m.role == "tool" %}<s>ipython {{ m.content | tojson }}</s>
  {% else %}<s>{{ m.role }} {{ m.content | trim }}</s>
  {% endif %}
{% endfor %}
{% if add_generation_prompt %}<s>assistant {% endif %}{{ prefill }}"""

# Ids have nine characters, user and assistant take turns around calls, no text is shown beside a
# call, no message is empty, and the system's words go in the user's, if those come last.
LIKE_MISTRAL = """\
{% macro checked(id) %}
{% if id | length != 9 or not id.isalnum() %}{{ raise_exception("Bad id") }}{% endif %}{{ id }}
{%- endmacro %}
{% set system = messages[0].content if messages[0].role == "system" else "" %}
{% set rest = messages[1:] if system else messages %}
{% for m in rest if m.role != "tool" and "tool_calls" not in m %}
  {% if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("Take turns") }}{% endif %}
  {% if not m.content %}{{ raise_exception("Say something") }}{% endif %}
{% endfor %}
<s>{{ tools | tojson }}
{% for m in rest %}
  {% if m.role == "user" %}[ask]{{ system ~ "\\n\\n" if system and loop.last else "" }}
{{- m.content }}[/ask]
  {% elif m.role == "tool" %}[result {{ checked(m.tool_call_id) }}]{{ m.content }}
  {% elif "tool_calls" in m %}
    {% for c in m.tool_calls %}[call {{ checked(c.id) }}]{{ c.function | tojson }}{% endfor %}</s>
  {% else %}{{ m.content | trim }}</s>
  {% endif %}
{% endfor %}
{{ prefill }}"""

# It asks for calls in tags, but shows only a message's text.
LIKE_SMOLLM = """\
<s>Call in <tool_call> tags: {{ tools | tojson }}</s>
{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}
{% if add_generation_prompt %}<s>assistant {% endif %}{{ prefill }}"""

FAMILIES = {"qwen": LIKE_QWEN, "llama": LIKE_LLAMA, "mistral": LIKE_MISTRAL, "smollm": LIKE_SMOLLM}
