"""Twenty prompts to real Granite on each protocol, each followed by its tools' results.

Not collected by default, since it takes minutes: `pytest -s tests/agents/check_granite.py`.
"""

import pytest

from tests.api import granite
from tests.api.serving import CLIENTS
from tests.api.test_granite import url  # noqa: F401


@pytest.mark.parametrize("client", CLIENTS)
def test_no_markup_leaks_and_every_call_fits(url, client):  # noqa: F811
    turns, calling = [], 0
    for number, prompt in enumerate(granite.PROMPTS):
        agent = client(url, granite.TOOLS, stream=number % 2 == 0, max_tokens=120)
        turns.append(first := agent.say(prompt))
        if first.calls:
            calling += 1
            agent.max_tokens = 40
            turns.append(agent.answer(first.calls, ['{"status": "ok", "result": 17}'] * len(first.calls)))
    print(*(f"\n{turn.text!r} {[call[1:] for call in turn.calls]}" for turn in turns))
    print(
        f"{client.__name__}: {calling} prompts led to calls, {sum(len(turn.calls) for turn in turns)} in all"
    )
    for turn in turns:
        granite.check(turn)
    assert calling >= 15
