"""What is particular to one protocol."""

import json

from moot.api.messages.request import CountTokensRequest
from tests.support.bodies import BARE, CHAT, COMPLETIONS, MESSAGES, RESPONSES, WITH_TOOLS
from tests.support.outputs import PATH, xml
from tests.support.scripted import HELLO


def test_models_health_and_unknown_routes(server):
    (model,) = server.http.get("/v1/models").json()["data"]
    assert (model["id"], model["max_model_len"]) == ("scripted", 5000)
    assert server.http.get("/v1/models/scripted").json() == model
    assert server.http.get("/v1/models/other").status_code == server.http.get("/v1/other").status_code == 404
    assert server.http.get("/v1/messages/other").json()["error"]["type"] == "not_found_error"
    assert CHAT in server.http.get("/openapi.json").json()["paths"]
    assert server.http.get("/health").status_code == 200


def test_tokenize_and_detokenize(server):
    raw = server.json("/tokenize", {"prompt": "é<|im_end|>", "return_token_strs": True})
    assert raw["tokens"] == server.engine.tokenizer.encode("é<|im_end|>").ids
    assert (raw["count"], raw["token_strs"][-1]) == (len(raw["tokens"]), "<|im_end|>")
    assert server.json("/detokenize", raw) == {"prompt": "é<|im_end|>"}
    assert server.post("/detokenize", {"tokens": [10**6]}).status_code == 400
    server.json(CHAT, WITH_TOOLS[CHAT])
    assert server.json("/tokenize", WITH_TOOLS[CHAT])["tokens"] == list(server.engine.requests[-1].prompt)


def test_sampling_fields_lie_over_the_models_defaults(server):
    given = {
        "temperature": 0.5,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "seed": 3,
        "ignore_eos": True,
        "max_tokens": 2,
    }
    server.json(CHAT, BARE[CHAT] | given | {"logit_bias": {"7": -3}, "n": 2})
    sampling = server.engine.requests[0].sampling
    assert {name: getattr(sampling, name) for name in given} == given
    assert (sampling.top_k, sampling.logit_bias) == (20, {7: -3})
    assert [request.choice for request in server.engine.requests] == [0, 1]
    server.json(COMPLETIONS, {"prompt": "a", "top_k": -1})
    assert (server.engine.requests[-1].sampling.top_k, server.engine.requests[-1].sampling.max_tokens) == (
        -1,
        16,
    )


def test_completions_of_several_prompts(server):
    server.engine.script = lambda request: f"{request.prompt[0]}-{request.choice}"
    body = {"prompt": [[40, 41], [50]], "n": 2, "return_token_ids": True}
    response = server.json(COMPLETIONS, body)
    assert [choice["text"] for choice in response["choices"]] == ["40-0", "40-1", "50-0", "50-1"]
    assert [choice["prompt_token_ids"] for choice in response["choices"]] == [[40, 41], [40, 41], [50], [50]]
    generated = sum(len(choice["token_ids"]) for choice in response["choices"])
    assert (response["usage"]["prompt_tokens"], response["usage"]["completion_tokens"]) == (3, generated)
    *chunks, last = server.events(COMPLETIONS, body | {"stream_options": {"include_usage": True}})
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], generated)
    for whole in response["choices"]:
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == whole["index"]]
        assert "".join(part["text"] for part in parts) == whole["text"]
        assert [token for part in parts for token in part["token_ids"]] == whole["token_ids"]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["stop"]


def test_logprobs_in_vllms_shapes(server):
    server.engine.say("7")
    body = {"prompt": "XY", "max_tokens": 1, "echo": True, "logprobs": 1}
    (choice,) = server.json(COMPLETIONS, body)["choices"]
    assert choice["text"] == "XY7"
    assert choice["logprobs"] == {
        "tokens": ["X", "Y", "7"],
        "text_offset": [0, 1, 2],
        "token_logprobs": [None, -30, -30],
        "top_logprobs": [None, {"A": -1, "Y": -30}, {"A": -1, "7": -30}],
    }
    scoring = server.json(COMPLETIONS, body | {"max_tokens": 0})
    assert (scoring["choices"][0]["logprobs"]["tokens"], scoring["usage"]["completion_tokens"]) == (
        ["X", "Y"],
        0,
    )

    likeliest, y = (str(server.engine.tokenizer.token_to_id(text)) for text in "AY")
    expected = {
        y: {"logprob": -30, "rank": 30, "decoded_token": "Y"},
        likeliest: {"logprob": -1, "rank": 1, "decoded_token": "A"},
    }
    assert server.json(COMPLETIONS, {"prompt": "XY", "prompt_logprobs": 1})["choices"][0][
        "prompt_logprobs"
    ] == [None, expected]

    fields = {
        "logprobs": True,
        "top_logprobs": 1,
        "prompt_logprobs": 0,
        "return_token_ids": True,
        "max_tokens": 1,
    }
    chat = server.json(CHAT, BARE[CHAT] | fields)
    top = [{"token": "A", "logprob": -1, "bytes": [65]}]
    assert chat["choices"][0]["logprobs"] == {
        "content": [{"token": "7", "logprob": -30, "bytes": [55], "top_logprobs": top}]
    }
    assert len(chat["prompt_logprobs"]) == len(chat["prompt_token_ids"]) == chat["usage"]["prompt_tokens"]
    opening, token = server.events(CHAT, BARE[CHAT] | fields)
    assert opening["prompt_token_ids"] == chat["prompt_token_ids"]
    assert all(token["choices"][0][key] == chat["choices"][0][key] for key in ("token_ids", "logprobs"))


def test_stop_reasons(server):
    (choice,) = server.json(CHAT, BARE[CHAT] | {"stop": "there"})["choices"]
    assert (choice["message"]["content"], choice["finish_reason"], choice["stop_reason"]) == (
        "Hi ",
        "stop",
        "there",
    )
    message = server.json(MESSAGES, BARE[MESSAGES] | {"stop_sequences": ["there"]})
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "there")
    server.engine.say("7" * 1200)
    for path in (CHAT, COMPLETIONS):
        (choice,) = server.json(path, BARE[path])["choices"]
        assert (choice["finish_reason"], choice["stop_reason"]) == ("length", "repetition")
    assert server.json(MESSAGES, BARE[MESSAGES])["stop_reason"] == "max_tokens"
    assert server.json(MESSAGES, BARE[MESSAGES] | {"loop_guard": False})["stop_reason"] == "end_turn"
    assert server.json(RESPONSES, BARE[RESPONSES])["stop_reason"] == "repetition"


def test_reasoning_has_both_names_and_each_protocol_switches_it(server):
    server.engine.say("Hm.</think>Yes.")
    response = server.json(CHAT, BARE[CHAT] | {"chat_template_kwargs": {"enable_thinking": True}})
    assert response["choices"][0]["message"] == {
        "role": "assistant",
        "content": "Yes.",
        "reasoning": "Hm.",
        "reasoning_content": "Hm.",
    }
    server.json(MESSAGES, BARE[MESSAGES] | {"thinking": {"type": "enabled", "budget_tokens": 99}})
    assert (
        server.engine.prompt().endswith("<think>\n")
        and server.engine.requests[-1].sampling.thinking_token_budget == 99
    )
    off = {
        CHAT: {"reasoning_effort": "none"},
        RESPONSES: {"reasoning": {"effort": "none"}},
        MESSAGES: {"thinking": {"type": "disabled"}},
    }
    for path, fields in off.items():
        server.json(path, BARE[path] | fields)
        assert server.engine.prompt().endswith("</think>")


def test_one_call_only_on_each_protocol(server):
    server.engine.say(xml(PATH) * 2)
    chat = server.json(CHAT, WITH_TOOLS[CHAT] | {"parallel_tool_calls": False})
    response = server.json(
        RESPONSES, WITH_TOOLS[RESPONSES] | {"tool_choice": {"type": "function", "name": "open_file"}}
    )
    message = server.json(
        MESSAGES, WITH_TOOLS[MESSAGES] | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    )
    assert (
        len(chat["choices"][0]["message"]["tool_calls"])
        == len(response["output"])
        == len(message["content"])
        == 1
    )


def test_claude_codes_requests_share_their_prefix(server):
    def prompt(header, content):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={header};"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ]
        messages = [{"role": "user", "content": content}, {"role": "system", "content": "A note."}]
        server.json(MESSAGES + "?beta=true", {"system": system, "messages": messages, "max_tokens": 32000})
        return server.engine.prompt()

    turns = "system\nBe brief.", "user\nHello", "user\nA note."
    expected = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    assert prompt(1, "Hello") == prompt(2, [{"type": "text", "text": "Hello"}]) == expected


def test_a_reminder_beside_a_result_is_no_new_turn():
    def roles(text):
        blocks = [{"type": "tool_result", "tool_use_id": "a"}, {"type": "text", "text": text}]
        request = CountTokensRequest(messages=[*HELLO, {"role": "user", "content": blocks}])
        return [message.role for message in request.conversation().messages]

    reminder = "<system-reminder>\nA note.\n</system-reminder>"
    assert roles(reminder * 2) == ["user", "tool", "system"]
    assert roles(f"{reminder}Stop!{reminder}") == ["user", "tool", "user"]


def test_an_assistants_last_message_is_a_prefill(server):
    server.json(MESSAGES, BARE[MESSAGES] | {"messages": [*HELLO, {"role": "assistant", "content": "Once"}]})
    assert server.engine.prompt().endswith("assistant\nOnce")


def test_codexs_kinds_of_tool(server):
    tools = [
        {"type": "web_search"},
        {
            "type": "namespace",
            "name": "files",
            "description": "On disk.",
            "tools": WITH_TOOLS[RESPONSES]["tools"],
        },
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"},
        },
    ]
    calls = (
        xml(PATH, "files__open_file")
        + "\n"
        + xml("<parameter=input>\n*** Begin\n+1\n</parameter>", "apply_patch")
    )
    server.engine.say(calls, calls, "Done.")
    events = server.events(RESPONSES, {"input": HELLO, "tools": tools})
    assert "response.custom_tool_call_input.done" in [event["type"] for event in events]
    function, custom = output = server.json(RESPONSES, {"input": HELLO, "tools": tools})["output"]
    assert (function["namespace"], function["name"], json.loads(function["arguments"])) == (
        "files",
        "open_file",
        {"path": "a"},
    )
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "*** Begin\n+1")
    results = [
        {"type": item["type"] + "_output", "call_id": item["call_id"], "output": "ok"} for item in output
    ]
    server.json(RESPONSES, {"input": [*HELLO, *output, *results], "tools": tools})
    assert all(piece in server.engine.prompt() for piece in (calls, "On disk.", "start: PATCH"))
