"""Real Granite behind `moot serve`, through the SDKs."""

import pytest

from tests.api import granite
from tests.api.serving import CLIENTS, GRANITE, ChatClient, moot_serve

pytestmark = pytest.mark.weights


@pytest.fixture(scope="module")
def url():
    with moot_serve(GRANITE, "--device", "cpu", "--kv-cache-memory-bytes", 2**28) as address:
        yield address


def test_it_answers_the_openai_sdk(url):
    turn = ChatClient(url, [], stream=False, max_tokens=20).say("What is the capital of France?")
    assert "Paris" in turn.text


@pytest.mark.parametrize("client", CLIENTS)
def test_a_two_step_tool_loop(url, client):
    agent = client(url, [granite.WEATHER], stream=True, max_tokens=60)
    first = agent.say("What is the weather in Oslo?")
    assert [(name, arguments["city"]) for _, name, arguments in first.calls] == [("get_weather", "Oslo")]
    second = agent.answer(first.calls, ['{"temperature": 17, "sky": "cloudy"}'])
    assert "17" in second.text and not second.calls
    assert second.cached_tokens >= first.prompt_tokens // 16 * 16
    granite.check(first), granite.check(second)
