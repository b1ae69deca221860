"""Everyday running: the version, the log, a chat with a server, the summary, and the files for a service."""

import configparser
import importlib.metadata
import io
import json
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest

import moot
from moot.api.access import AccessPolicy
from moot.cli import main, parse
from moot.cli.summary import agent_commands
from tests.support.pictures import noise, seeing_frontend, shown
from tests.support.scripted import ScriptedEngine, scripted_frontend
from tests.support.serving import serve_process, serving

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("words", [["--version"], ["serve", "--version"]])
def test_the_version(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(words)
    assert capsys.readouterr().out == f"moot {moot.__version__}\n"


def test_a_source_tree_serves_without_being_installed(monkeypatch):
    def not_installed(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata.Distribution, "from_name", not_installed)
    with serving(scripted_frontend()) as url:
        assert httpx.get(f"{url}/openapi.json").json()["info"]["version"] == moot.__version__


def test_the_log_level_applies_from_the_first_line(caplog):
    parse(["serve", "M", "--jinja", "--log-level", "WARNING"])
    assert not caplog.messages
    assert main(["verify", "./absent", "--jinja", "--log-level", "debug"]) == 1
    assert "--jinja is not needed" in caplog.text and "Traceback" in caplog.text


def test_chat_talks_to_a_running_server(capsys, caplog, monkeypatch):
    frontend = scripted_frontend(
        "qwen3_coder", engine=lambda folder: ScriptedEngine(folder, max_model_len=500)
    )
    engine = frontend.engine
    engine.say("<think>\nHmm.\n</think>\n\nOne.", "Two.")
    with serving(frontend, access=AccessPolicy(keys=["sesame"])) as url:
        assert main(["chat", "--url", url, "-p", "Hello"]) == 1
        assert "set MOOT_API_KEY" in capsys.readouterr().err

        monkeypatch.setenv("MOOT_API_KEY", "sesame")
        monkeypatch.setattr(sys, "stdin", io.StringIO("First\nSecond\n"))
        flags = ["--system-prompt", "Be brief.", "--temp", "0.5", "--seed", "3", "--isq", "q4k"]
        assert main(["chat", "--url", f"{url}/v1/", *flags]) == 0
        assert capsys.readouterr() == ("One.\nTwo.\n", "Hmm.\n\n")
        assert re.search("(?s)Be brief.*First.*One.*Second", engine.prompt())
        assert (engine.requests[-1].sampling.temperature, engine.requests[-1].sampling.seed) == (0.5, 3)
        assert "--isq has no effect with --url" in caplog.text

        engine.fail_after = 1
        for prompt, message in [("7" * 600, "prompt is too long"), ("Hello", "not finite")]:
            assert main(["chat", "--url", url.removeprefix("http://"), "-p", prompt]) == 1
            assert message in capsys.readouterr().err


def test_chat_shows_images(tmp_path, capsys, monkeypatch):
    first, second = noise(64, 64), noise(96, 64)
    first.save(tmp_path / "a.png")
    second.save(tmp_path / "b c.webp", lossless=True)
    frontend = seeing_frontend()
    with serving(frontend) as url:
        chat = ["chat", "--url", url, "--image", str(tmp_path / "a.png")]
        assert main([*chat, "--image", str(tmp_path / "b c.webp"), "-p", "Which?"]) == 0
        assert shown(frontend.engine.requests[-1]) == [first.tobytes(), second.tobytes()]

        typed = f"One\nTwo\n/image '{tmp_path}/b c.webp'\nThree\n/clear\nFour\n"
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        assert main(chat) == 0
        assert [len(request.images) for request in frontend.engine.requests[1:]] == [1, 1, 2, 0]
    for file, cause in [(tmp_path / "absent.png", "cannot be read"), (__file__, "is not a PNG")]:
        assert main(["chat", "./no-model", "--image", str(file)]) == 1
        assert f"Could not process image: {file} {cause}" in capsys.readouterr().err


def test_chat_says_when_no_server_is_there(capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert main(["chat", "--url", f"127.0.0.1:{deaf.getsockname()[1]}", "-p", "Hello"]) == 1
    assert "start the server, or correct --url" in capsys.readouterr().err


def test_the_lines_for_agents_survive_a_shell_and_any_model_name():
    name = """my "model's" $(exit 1); `x`"""
    lines = agent_commands("http://[::1]:8000", name, 200000, has_key=True)

    def shown(client, program, what):
        script = f"{program}() {{ printf '%s\\n' {what}; }}; MOOT_API_KEY='a b'; {lines[client]}"
        return subprocess.check_output(["bash", "-c", script], text=True).splitlines()

    assert shown("Claude Code", "claude", '"$ANTHROPIC_MODEL" "$ANTHROPIC_AUTH_TOKEN"') == [name, "a b"]
    assert shown("Qwen Code", "qwen", '"$OPENAI_MODEL" "$OPENAI_BASE_URL"') == [name, "http://[::1]:8000/v1"]
    (config,) = shown("opencode", "opencode", '"$OPENCODE_CONFIG_CONTENT"')
    assert json.loads(config)["provider"]["moot"]["models"][name]["limit"]["context"] == 200000
    codex = shown("Codex", "codex", '"$@"')
    assert (
        codex[1] == name and tomllib.loads(codex[-1])["model_providers"]["moot"]["env_key"] == "MOOT_API_KEY"
    )


def docker_instruction(name):
    return json.loads(re.search(rf"^{name} .*?(\[.*\])$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1])


def test_the_dockerfile_copies_files_that_exist_and_starts_the_server():
    copied = re.findall(r"^COPY (?!--from)(.+) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert copied and all((ROOT / name).exists() for names in copied for name in names.split())
    args = parse([*docker_instruction("ENTRYPOINT")[1:], "M"])
    assert (args.command, args.host, args.port) == ("serve", "0.0.0.0", 8000)


def test_the_units_command_serves_passes_the_containers_health_check_and_stops(talker, tmp_path):
    unit = configparser.ConfigParser()
    unit.read(ROOT / "deploy" / "moot.service")
    service = unit["Service"]
    (config := tmp_path / "serve.yaml").write_text(f"model: {talker}\ndevice: cpu\n")
    _, command, *words = shlex.split(service["ExecStart"].replace("/etc/moot/serve.yaml", str(config)))
    assert parse([command, *words]).shutdown_timeout + 10 <= int(service["TimeoutStopSec"])
    with serve_process(*words, env={"MOOT_API_KEY": "sesame"}) as server:
        _, *check = (
            word.replace("http://127.0.0.1:8000", server.url) for word in docker_instruction("HEALTHCHECK")
        )
        subprocess.run([sys.executable, *check], check=True)
        assert f"ANTHROPIC_BASE_URL={server.url} " in server.log() and "sesame" not in server.log()
        server.terminate()
        assert server.wait(20) == 0

    config.write_text("prot: 1\n")
    assert main([command, *words]) == int(service["RestartPreventExitStatus"])
