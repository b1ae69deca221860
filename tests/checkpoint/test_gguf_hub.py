"""`owner/repo:Q4_K_M`, against a hub on loopback. The client reads its address as a process starts."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import moot

COMMIT = "0123456789" * 4
SPLITS = [f"Q8_0/m[1]-Q8_0-0000{index}-of-00002.gguf" for index in (1, 2)]
FILES = ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "mmproj-Q8_0.gguf", "config.json", *SPLITS]

_RESOLVE = """
import sys
from moot.checkpoint.hub import resolve
from moot.core.errors import CheckpointError
for name in sys.argv[2:]:
    try:
        print(resolve(name, weights=sys.argv[1] == "True").read_text())
    except CheckpointError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    """One repository, each of whose files holds its own name."""

    def do_HEAD(self):
        path, body, status = unquote(urlsplit(self.path).path), b"", 200
        if path.startswith("/api/models/owner/repo/tree/"):
            entries = [{"type": "file", "path": file, "size": len(file), "oid": _id(file)} for file in FILES]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/models/owner/repo"):
            body = json.dumps({"id": "owner/repo", "sha": COMMIT}).encode()
        elif path.startswith(f"/owner/repo/resolve/{COMMIT}/"):
            body = path.split("/", 5)[5].encode()
        else:
            status = 404
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": _id(body.decode()), "X-Repo-Commit": COMMIT}
        for name, value in (headers | ({} if body else {"X-Error-Code": "RepoNotFound"})).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


def _id(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_named_files_are_fetched_and_then_serve_offline(server, tmp_path):
    def resolve(*names, weights=True, offline=False):
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(Path(moot.__file__).parents[1]),
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": str(int(offline)),
        }
        command = [sys.executable, "-c", _RESOLVE, str(weights), *names]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    def fetched():
        snapshot = tmp_path / "hub/models--owner--repo/snapshots" / COMMIT
        return {file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*.*")}

    first, absent, nobody = resolve("owner/repo:Q8_0", "owner/repo:Q6_K", "owner/other:Q8_0", weights=False)
    assert first == SPLITS[0] and fetched() == {SPLITS[0]}
    assert "no Q6_K" in absent and "m-Q4_K_M, m-Q4_K_S" in absent
    assert nobody.startswith("owner/other is neither")

    names = ["owner/repo:Q8_0", "owner/repo:q4_k_m"]
    assert resolve(*names) == [SPLITS[0], "m-Q4_K_M.gguf"]
    assert fetched() == {*SPLITS, "m-Q4_K_M.gguf"}
    *cached, uncached = resolve(*names, "owner/repo:Q4_K_S", offline=True)
    assert cached == [SPLITS[0], "m-Q4_K_M.gguf"] and "no Q4_K_S" in uncached
