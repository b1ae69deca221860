"""Times what a client of `moot serve` sees of `coder-nvfp4`: streaming, a grammar, a long chat, and stalls.

    python benchmarks/serving.py --tokenizer Qwen/Qwen3-Coder-30B-A3B-Instruct

The arguments go to `moot serve`. They must lend the dummy weights Qwen3-Coder's tokenizer and template.
"""

import json
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.request import Request, urlopen

from moot.bench.remote import RemoteServer
from moot.bench.rows import NEW_TOKENS, RUNS, parse_row
from moot.bench.subject import at_once
from moot.cli.bench import GREEDY, SAMPLED

HERE = Path(__file__).parent
MODEL, PROSE = str(HERE / "models" / "coder-nvfp4"), (HERE / "prose.txt").read_text()
WRITE_FILE = {
    "name": "write_file",
    "parameters": {"type": "object", "properties": {"content": {"type": "string"}}, "required": ["content"]},
}


class Client:
    def __init__(self, url: str) -> None:
        self.url = url

    def events(self, path: str, **body: Any) -> Iterator[tuple[float, dict[str, Any]]]:
        """Yield each event of a streamed reply, with the time of its arrival."""
        body |= {"model": MODEL, "stream": True, "stream_options": {"include_usage": True}, **SAMPLED}
        request = Request(self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urlopen(request) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield time.perf_counter(), json.loads(line[6:])

    def chat(self, texts: list[str], max_tokens: int, **body: Any) -> tuple[float, dict[str, Any]]:
        """Return the seconds to the end of the reply, and its usage."""
        roles = ("user", "assistant")
        messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]
        start = time.perf_counter()
        *_, (end, last) = self.events(
            "/v1/chat/completions", messages=messages, max_tokens=max_tokens, **body
        )
        assert last["usage"]["completion_tokens"] == max_tokens, last
        return end - start, last["usage"]


def grammar_speed(client: Client, streams: int) -> float:
    """Random weights never close the argument that the grammar opens, so every token is masked."""
    call = {"tools": [{"type": "function", "function": WRITE_FILE}], "tool_choice": "required"}
    prompts = [f"Agent {index}. {PROSE[:3600]}" for index in range(streams)]

    def seconds(new_tokens: int) -> float:
        start = time.perf_counter()
        at_once(lambda prompt: client.chat([prompt], new_tokens, **call), prompts)
        return time.perf_counter() - start

    seconds(32)
    differences = (seconds(1 + NEW_TOKENS) - seconds(1) for _ in range(RUNS))
    return streams * NEW_TOKENS / statistics.median(differences)


def longest_stall(client: Client, texts: list[str]) -> float:
    """Return the longest gap in one stream, while another request's prompt is prefilled."""
    prefill, times = threading.Thread(target=client.chat, args=(texts, 1)), []
    for arrival, _ in client.events("/v1/completions", prompt=[0], max_tokens=20000, ignore_eos=True):
        times.append(arrival)
        if len(times) == 1:
            prefill.start()
        elif not prefill.is_alive():
            break
    return max(later - earlier for earlier, later in pairwise(times))


def measure(client: Client) -> None:
    row = parse_row("decode 1x1024")
    for name, sampling in {"greedy": GREEDY, "sampled": SAMPLED}.items():
        server = RemoteServer(client.url, MODEL, sampling)
        print(f"{row}, streamed and {name}: {row.measure(server):.0f} tokens/s")
    for streams in 1, 8:
        print(f"{streams} at once inside calls, sampled: {grammar_speed(client, streams):.0f} tokens/s")

    texts = [f"Part {index}. {PROSE[:4700]}" for index in range(95)]
    print(f"longest stall during a long prefill: {longest_stall(client, texts):.2f} s")
    for turn in range(3):
        texts += ["Go on.", f"Turn {turn}. {PROSE[:2300]}"]
        seconds, usage = client.chat(texts, 1)
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        print(f"{cached} cached and {usage['prompt_tokens'] - cached} new tokens: a reply in {seconds:.2f} s")


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moot", "serve", MODEL, "--load-format", "dummy", "--port", str(port)]
    with subprocess.Popen([*command, *sys.argv[1:]]) as server:
        try:
            while server.poll() is None:
                try:
                    urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                except (URLError, ConnectionError):
                    time.sleep(0.1)
            measure(Client(f"http://127.0.0.1:{port}"))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
