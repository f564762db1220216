"""A server whose model thinks and calls tools by a script, and the official clients for it."""

import contextlib
import json
import shutil
from pathlib import Path

import checkpoints
import pytest
from serving import ROOMY, serve

anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")

PROGRAM = Path(__file__).with_name("scripted_server.py")
TEMPLATE = """\
{% for tool in tools or () %}<s>tool {{ tool | tojson }}</s>{% endfor %}
{% if reasoning_effort %}<s>effort {{ reasoning_effort }}</s>{% endif %}
{% for m in messages %}<s>{{ m.role }} {{ "" -}}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content -}}
{% for f in m.tool_calls | map(attribute="function") %}<tool_call>
{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}
</tool_call>{% endfor %}</s>{% endfor %}
{% if add_generation_prompt %}<s>assistant {{ "<think></think>" if enable_thinking is false }}
{%- endif %}"""

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}


def think(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Scripted:
    def __init__(self, server, script, held):
        self.server = server
        self._script = script
        usual = {"api_key": "none", "max_retries": 0}
        direct = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"{server.url}/v1", http_client=direct, **usual)
        self.openai = held.enter_context(client)
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        client = anthropic.Anthropic(base_url=server.url, http_client=direct, **usual)
        self.anthropic = held.enter_context(client)

    def says(self, replies):
        """One reply to every conversation, or one for each cue."""
        checkpoints.write_json(
            self._script, replies if isinstance(replies, dict) else {"": replies}
        )

    def prompt(self, path, body):
        tokens = self.server.ask(f"{path}/render", body)["token_ids"]
        return self.server.ask("/detokenize", {"tokens": tokens})["prompt"]


@contextlib.contextmanager
def serve_scripted(tiny_model, folder, *flags):
    model, script = shutil.copytree(tiny_model, folder / "model"), folder / "script.json"
    tokenizer = checkpoints.byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    checkpoints.save_tokenizer(model, tokenizer)
    checkpoints.edit_json(model / "tokenizer_config.json", chat_template=TEMPLATE)
    checkpoints.write_json(script, {})
    with (
        serve(model, *ROOMY, *flags, program=(PROGRAM, script)) as server,
        contextlib.ExitStack() as held,
    ):
        yield Scripted(server, script, held)
