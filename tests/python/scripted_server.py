"""`octavo`, with a model that says what the JSON file given first tells it to.

The file maps cues to replies. A prompt gets the reply of the cue that comes last in it, if any.
The engine really runs: a mask forces each token, where the request's own grammar allows it.
"""

import json
import sys
from pathlib import Path

from octavo._cli import main
from octavo._core.grammar import Grammar
from octavo._requests.request import RequestMaker

SCRIPT = Path(sys.argv[1])


def make_scripted(maker, prompt, checked, make=RequestMaker.make, **options):
    script, model = json.loads(SCRIPT.read_text()), maker._model
    places = {(prompt.text or "").rfind(cue): reply for cue, reply in script.items()}
    if places and max(places) >= 0:
        (run,) = model.tokenizer.encode([places[max(places)]], add_special_tokens=False)
        run.append(min(model.end_token_ids))
        grammar = checked.grammar or Grammar.any_tokens(model.vocab_size)
        forced = grammar.with_thought_budget(0, opener=run, closer=run, has_begun=True)
        checked = checked._replace(grammar=forced)
    return make(maker, prompt, checked, **options)


RequestMaker.make = make_scripted
sys.exit(main(sys.argv[2:]))
