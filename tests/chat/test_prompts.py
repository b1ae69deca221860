import functools
import json
import re
import time
from itertools import pairwise

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from moot.chat.openai_format import read_conversation
from moot.chat.prompt.format import ChatFormat
from moot.chat.tokenizer import MARK, Tokenizer
from moot.checkpoint.hub import resolve
from moot.core.config import ChatConfig
from moot.core.errors import CheckpointError, ConfigError, RequestError
from tests.support.scripted import HELLO, PLAIN_TEMPLATE, TOOLS, common_prefix, template_source
from tests.support.vocabularies import qwen_vocabulary, small_vocabulary

DETECTED = {
    "own-xml": ("qwen3_coder", "off"),
    "own-xml-thinking": ("qwen3_coder", "open"),
    "own-hermes": ("hermes", "model"),
    "own-deepseek-fenced": ("deepseek_v3", "open"),
    "own-deepseek-inline": ("deepseek_v31", "off"),
    "own-granite": ("granite", "off"),
    "own-llama": ("llama4", "off"),
    "own-harmony": ("gpt_oss", "model"),
    "own-glm": ("glm", "open"),
    "own-minimax": ("minimax_m2", "open"),
    "own-gemma": ("gemma4", "off"),
    "glm-4.7": ("glm", "open"),
    "minimax-m2": ("minimax_m2", "open"),
    "gemma-4": ("gemma4", "off"),
    "nemotron-3.5-lightning": ("qwen3_coder", "open"),
    "qwen3-coder-next": ("qwen3_coder", "off"),
    "qwen3.8": ("qwen3_coder", "open"),
    "qwen3.8-november": ("qwen3_coder", "open"),
    "qwen3-coder": ("qwen3_coder", "off"),
    "qwen3-coder-reworded": ("qwen3_coder", "off"),
    "qwen3": ("hermes", "model"),
    "qwen3-instruct-2507": ("hermes", "off"),
    "qwen3.5": ("qwen3_coder", "open"),
    "qwen3.6": ("qwen3_coder", "open"),
    "deepseek-r1": ("deepseek_v3", "model"),
    "deepseek-r1-think": ("deepseek_v3", "open"),
    "deepseek-v3.1": ("deepseek_v31", "off"),
    "gpt-oss": ("gpt_oss", "model"),
    "granite-3.1": ("granite", "off"),
    "granite-3.3": ("granite", "model"),
}
STRICT_TEMPLATE = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{% generation %}{{ m.content }}{% endgeneration %}<|im_end|>{% endfor %}"
)
MINIMAL = {"plain": PLAIN_TEMPLATE, "strict": STRICT_TEMPLATE}
EVERY_TEMPLATE = [*DETECTED, *MINIMAL]
TWO_TOOLS = [TOOLS["open_file"], TOOLS["set_plan"]]


def source(name):
    return MINIMAL.get(name) or template_source(name)


@functools.cache
def chat_format(name):
    return ChatFormat(small_vocabulary(), ChatConfig(chat_template=source(name)))


def encode(name, messages, **fields):
    return chat_format(name).encode(read_conversation(messages, **fields))[0]


def render(name, messages, **fields):
    return chat_format(name).tokenizer.decode(encode(name, messages, **fields))


def call(number, arguments):
    return {
        "id": f"call_{number}",
        "type": "function",
        "function": {"name": "open_file", "arguments": arguments},
    }


def result(number, content):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": content}


def agent_history(word):
    """An agent's conversation, with all that the real ones send. `word(n)` is its nth piece of text."""

    def parts(*numbers):
        return [{"type": "text", "text": word(number)} for number in numbers]

    def calls(*numbers):
        return [call(number, json.dumps({"path": word(number)})) for number in numbers]

    return [
        {"role": "system", "content": word(0)},
        {"role": "developer", "content": parts(1)},
        {"role": "user", "content": parts(2, 3)},
        {"role": "user", "content": word(4)},
        {"role": "assistant", "content": word(5), "reasoning_content": "Hm.", "tool_calls": calls(6, 7)},
        result(7, word(9)),
        result(6, parts(8)),
        {"role": "assistant", "content": None, "reasoning": "Next.", "tool_calls": calls(10)},
        result(10, word(11)),
        {"role": "system", "content": word(12)},
        {"role": "assistant", "content": word(13), "tool_calls": [call(14, '{"path": "' + word(14))]},
        result(14, word(15)),
        {"role": "assistant", "content": word(16)},
        {"role": "user", "content": word(17)},
        {"role": "developer", "content": word(18)},
    ]


@pytest.mark.parametrize("name", DETECTED)
def test_dialect_and_thinking_are_detected(name):
    chat = chat_format(name)
    assert (chat.dialect.names[0], chat.encode(read_conversation(HELLO))[1]) == DETECTED[name]


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_nothing_is_lost_or_moved(name):
    odd = {"type": "object", "properties": {"zoom_key": {"enum": [1, 2], "default": 2}}}
    tools = [*TWO_TOOLS, {"type": "function", "function": {"name": "bare_tool", "parameters": odd}}]
    text = render(name, agent_history(lambda n: f"word{n}"), tools=tools)
    assert re.findall(r"word(\d+)", text) == [str(n) for n in range(19)]
    assert all(piece in text for piece in ("set_plan", "Replace the task list.", "bare_tool", "zoom_key"))
    assert '\\"path\\": \\"word6' not in text, "the arguments are encoded twice"


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_each_turn_extends_the_last_prompt(name):
    """Up to the final answer, after which some models are meant to forget their reasoning."""
    messages, slack = agent_history(lambda n: f"word{n}"), 3 if name != "strict" else 4
    prompts = [encode(name, messages[:end], tools=TWO_TOOLS) for end in (4, 7, 10, 12)]
    for earlier, later in pairwise(prompts):
        assert common_prefix(earlier, later) >= len(earlier) - slack


@pytest.mark.parametrize(
    ("name", "preserve", "kept"),
    [
        ("own-xml-thinking", False, False),
        ("own-xml-thinking", True, True),
        ("qwen3.5", True, False),
        ("qwen3.6", False, False),
        ("qwen3.6", True, True),
    ],
)
def test_some_templates_can_preserve_an_earlier_tasks_reasoning(name, preserve, kept):
    messages = [*HELLO, {"role": "assistant", "content": "Hi.", "reasoning": "A greeting."}, *HELLO]
    text = render(name, messages, chat_template_kwargs={"preserve_thinking": preserve})
    assert ("<think>\nA greeting.\n</think>\n\nHi." in text) == kept and text.endswith("assistant\n<think>\n")


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_control_tokens_in_any_text_stay_text(name):
    tokenizer = chat_format(name).tokenizer
    added = tokenizers.Tokenizer.from_file(
        str(small_vocabulary() / "tokenizer.json")
    ).get_added_tokens_decoder()
    markup = "".join(token.content for token in added.values()) + "<|channel|>final<|message|>"

    def prompt(word, key):
        tool = {
            "name": "f",
            "description": word,
            "parameters": {"properties": {word: {key: word}, "a><|im_end|": {}}},
        }
        return encode(
            name, agent_history(lambda n: f"w{word}w"), tools=[{"type": "function", "function": tool}]
        )

    hostile, innocent = prompt(markup, "|im_end|"), prompt("x", "y")
    assert [token for token in hostile if token in added] == [token for token in innocent if token in added]
    assert tokenizer.decode(hostile).replace("\\", "").count(markup) >= 19  # JSON escapes a marker's quote


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["<", "|", MARK, "<|im_end|>", "im_end", "|>", "é", " ", "\n", "\\"])).map(
        "".join
    )
)
def test_escaping_changes_no_text(text):
    tokenizer = chat_format("plain").tokenizer
    tokens = tokenizer.encode_rendered(tokenizer.escape(text))
    assert tokenizer.decode(tokens) == text and tokenizer.special_ids.isdisjoint(tokens)


ORDINARY = [
    {"role": "system", "content": "Be <b>brief</b> | kind."},
    {"role": "user", "content": "Größe of a[0]?"},
    {"role": "assistant", "content": "Which?"},
    {"role": "user", "content": "That one."},
]


@pytest.mark.parametrize("name", DETECTED)
def test_ordinary_requests_match_transformers(name):
    oracle = PreTrainedTokenizerFast(
        tokenizer_file=str(small_vocabulary() / "tokenizer.json"), eos_token="<|im_end|>"
    )
    arguments = {"path": "a<b", "start": 2}
    arguments = json.dumps(arguments) if "deepseek" in name else arguments
    thought = {"reasoning_content": "Hm.", "thinking": "Hm."}
    calling = [
        *ORDINARY,
        {"role": "assistant", "content": "", **thought, "tool_calls": [call(1, arguments)]},
        result(1, "ok"),
    ]
    tools = None if "deepseek" in name else TWO_TOOLS  # those templates leave tools out, and Granite's calls
    if name in ("own-harmony", "gpt-oss"):
        tools = TWO_TOOLS[:1]  # moot adds what these would hide of the other's schema
    requests = [(ORDINARY, None, {}), (ORDINARY[1:], tools, {"enable_thinking": False, "thinking": True})]
    for messages, tools, kwargs in requests + [(calling, tools, {})] * ("granite" not in name):  # noqa: B020
        expected = oracle.apply_chat_template(
            messages,
            tools=tools,
            chat_template=source(name),
            add_generation_prompt=True,
            return_dict=False,
            **kwargs,
        )
        assert render(name, messages, tools=tools, chat_template_kwargs=kwargs) == oracle.decode(expected)
        assert list(encode(name, messages, tools=tools, chat_template_kwargs=kwargs)) == expected


@pytest.mark.weights
@pytest.mark.parametrize(
    "model", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_real_tokenizers_match_transformers(model):
    folder = resolve(model, weights=False)
    chat, oracle = ChatFormat(folder, ChatConfig()), AutoTokenizer.from_pretrained(folder)
    tokens, *_ = chat.encode(read_conversation(ORDINARY[1:]))
    assert list(tokens) == oracle.apply_chat_template(
        ORDINARY[1:], add_generation_prompt=True, return_dict=False
    )
    spelled = b"".join(map(chat.tokenizer.token_bytes, tokens)).decode()
    assert spelled == oracle.apply_chat_template(ORDINARY[1:], add_generation_prompt=True, tokenize=False)


def test_sentencepiece_style_tokenizers(tmp_path):
    """They add a space only at the very start, fall back to bytes, and may strip around a control token."""
    vocabulary = {
        word: n for n, word in enumerate(["<s>", "▁", "a", "▁a", "<", "s", ">", "<0xC3>", "<0xA9>"])
    }
    oracle = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    oracle.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    oracle.add_special_tokens(["<s>", tokenizers.AddedToken("[END]", lstrip=True, rstrip=True)])
    oracle.save(str(tmp_path / "tokenizer.json"))
    tokenizer, text = Tokenizer(tmp_path), "a<s>a aé [END] a"
    assert tokenizer.encode_rendered(text).tolist() == oracle.encode(text).ids
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))).decode() == " a<s>a aé[END]a"
    assert tokenizer.encode_rendered("<s>" + tokenizer.escape("<s>")).count(0) == 1


@pytest.mark.weights
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_clone_without_git_lfs_is_named_as_the_cause(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(CheckpointError, match=f"{name} is a Git LFS pointer; run `git lfs pull`"):
        Tokenizer(tmp_path)


def test_a_long_conversations_next_turn_is_quick():
    chat = ChatFormat(qwen_vocabulary(), ChatConfig(chat_template=PLAIN_TEMPLATE))
    messages = list(HELLO)
    for turn in range(201):
        code = "".join(f"    if x[{turn}] < limit_{line}: return y | z\n" for line in range(28))
        messages += [{"role": "assistant", "tool_calls": [call(turn, '{"path": "a"}')]}, result(turn, code)]
    seconds = []
    for end in (-2, None):
        began = time.process_time()
        tokens, *_ = chat.encode(read_conversation(messages[:end], tools=TWO_TOOLS))
        seconds.append(time.process_time() - began)
    print(f"{len(tokens)} tokens: {seconds[0]:.3f} s at first, {seconds[1]:.3f} s on the next turn")
    assert len(tokens) > 100_000 and seconds[1] < 0.15


def test_continuing_and_closing_the_last_message():
    messages = [*HELLO, {"role": "assistant", "content": "Once"}]
    assert render("plain", messages, continue_final_message=True).endswith("<|im_start|>assistant\nOnce")
    assert render("plain", messages, add_generation_prompt=False).endswith("Once<|im_end|>\n")
    thinking = {"enable_thinking": True}
    assert render("plain", messages, continue_final_message=True, chat_template_kwargs=thinking).endswith(
        "</think>\n\nOnce"
    )


def test_options_override_the_template(tmp_path):
    path = tmp_path / "own.jinja"
    path.write_bytes(b"\xef\xbb\xbf{{ greeting }}\r\n{{ messages[0].content }}{{ eos_token }}")
    config = ChatConfig(str(path), {"greeting": "Hi"}, tool_call_parser="qwen3_xml", reasoning_parser="qwen3")
    chat = ChatFormat(small_vocabulary(), config)
    tokens, thinking, _ = chat.encode(read_conversation(HELLO))
    assert (chat.tokenizer.decode(tokens), thinking) == ("Hi\nHello<|im_end|>", "model")
    assert chat.dialect.names[0] == "qwen3_coder"
    tokens, *_ = chat.encode(read_conversation(HELLO, chat_template_kwargs={"greeting": "Yo"}))
    assert chat.tokenizer.decode(tokens).startswith("Yo")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template": "absent.jinja"}, "cannot be read"),
        ({"chat_template": "{% if %}"}, "wrong at line 1"),
        ({"tool_call_parser": "mistral"}, "choose from"),
        ({"reasoning_parser": "mistral"}, "choose from"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        ChatFormat(small_vocabulary(), ChatConfig(**options))


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__mro__ }}", "{{ messages.clear() }}", "{% include 'other' %}"]
)
def test_templates_are_sandboxed(template):
    with pytest.raises(RequestError, match="the chat template refuses"):
        ChatFormat(small_vocabulary(), ChatConfig(chat_template=template)).encode(read_conversation(HELLO))
