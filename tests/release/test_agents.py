"""The real Codex and Claude Code read an image through a tool, set up as docs/guide/agents.md says.

The model is scripted. It and the agent run in a network namespace that has only loopback.
"""

import re
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tests" / "python"))

from server.harness import AGENT_TEMPLATE, ScriptedServer  # noqa: E402
from server.pictures import SEES, described, noise, saved  # noqa: E402
from server.replies import xml_call  # noqa: E402

PICTURE = saved(noise(64, 48))
ANSWER = "The picture is coloured noise."
NO_TELEMETRY = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER", "DO_NOT_TRACK"]
AGENTS = {
    "claude": ("claude-agent-sdk", "Claude Code", "Read", "file_path", "claude --print 'Describe shot.png'"),
    "codex": (
        "openai-codex-cli-bin",
        "Codex",
        "view_image",
        "path",
        "codex exec --skip-git-repo-check -c analytics.enabled=false 'Describe shot.png'",
    ),
}


@pytest.fixture
def server(tmp_path):
    isolated = tmp_path / "isolated"
    isolated.write_text(
        '#!/bin/sh\nexec unshare --map-root-user --net sh -c \'ip link set lo up && exec "$0" "$1"\' '
        f'{ROOT / "build/bin/scripted_server"} "$1"\n'
    )
    isolated.chmod(0o755)
    (tmp_path / "server").mkdir()
    with ScriptedServer(isolated, tmp_path / "server", AGENT_TEMPLATE, context=400_000, sequences=4, **SEES) as running:
        yield running


def documented_setup(title, url):
    row = re.search(rf"^\| {title} \| `(.+?)`", (ROOT / "docs/guide/agents.md").read_text(), re.MULTILINE)
    return row[1].replace("lockstep connect", f"lockstep connect --url {url}")


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_reads_an_image_and_answers(server, tmp_path, agent):
    package, title, tool, parameter, command = AGENTS[agent]
    home, project = tmp_path / "home", tmp_path / "project"
    (home / ".codex").mkdir(parents=True)
    project.mkdir()
    (project / "shot.png").write_bytes(PICTURE)
    look = "I should look.\n</think>\n\n" + xml_call(tool, **{parameter: project / "shot.png"})
    script = [("", "</think>Fine."), (f'"name": "{tool}"', look), (described(PICTURE), f"Seen.\n</think>\n\n{ANSWER}")]
    for number, (cue, reply) in enumerate(script):
        (server.folder / f"{number}.cue").write_text(cue)
        (server.folder / f"{number}.reply").write_text(reply)

    program = next(file.locate() for file in files(package) if file.name == agent)
    environment = {"HOME": str(home), "PATH": f"{program.parent}:{ROOT / 'build/bin'}:/usr/bin:/bin"}
    environment |= dict.fromkeys(NO_TELEMETRY, "1")
    inside = ["nsenter", f"--target={server.process.pid}", "--user", "--net", "--preserve-credentials", "bash", "-ec"]
    links = subprocess.check_output([*inside, "tail -n +3 /proc/net/dev | cut -d: -f1"], text=True)
    assert links.split() == ["lo"]
    result = subprocess.run(
        [*inside, f"{documented_setup(title, server.url)}\n{command}"],
        env=environment,
        cwd=project,
        input="",
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert (result.returncode, result.stdout.strip()) == (0, ANSWER), result.stderr + server.log()
    prompt = (server.folder / "2.prompt").read_text()
    assert prompt.index(f"<function={tool}>") < prompt.rindex("<tool_response>") < prompt.index(described(PICTURE))
    assert not re.search(r" /v1/\S+ [45]\d\d", server.log())
