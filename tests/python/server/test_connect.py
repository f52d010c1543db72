import json
import os
import subprocess

import tomllib
from conftest import error_message, run_lockstep

NAME = 'it\'s $(odd) "name"'


def test_each_agent_gets_the_servers_name_and_context(start_tiny):
    with start_tiny("--context", 2048, "--served-name", NAME, "--api-key", "sesame") as server:
        environment = {**os.environ, "LOCKSTEP_API_KEY": "sesame"}
        claude, codex, opencode = (
            run_lockstep("connect", agent, "--url", f"{server.url}/v1/", env=environment).stdout
            for agent in ("claude", "codex", "opencode")
        )
        assert "LOCKSTEP_API_KEY" in error_message("connect", "codex", "--url", server.url)
    assert "lockstep serve" in error_message("connect", "codex", "--url", server.url)
    assert "sesame" not in claude + codex + opencode

    lines = subprocess.check_output(["sh", "-c", claude + "env"], env=environment, text=True).splitlines()
    assert {f"ANTHROPIC_MODEL={NAME}", f"ANTHROPIC_BASE_URL={server.url}"} <= set(lines)
    assert {"ANTHROPIC_AUTH_TOKEN=sesame", "CLAUDE_CODE_MAX_CONTEXT_TOKENS=2048"} <= set(lines)

    codex = tomllib.loads(codex)
    assert (codex["model"], codex["model_context_window"]) == (NAME, 2048)
    assert codex["model_providers"][codex["model_provider"]]["base_url"] == f"{server.url}/v1"

    provider = json.loads(opencode)["provider"]["lockstep"]
    assert provider["options"] == {"baseURL": f"{server.url}/v1", "apiKey": "{env:LOCKSTEP_API_KEY}"}
    assert provider["models"][NAME]["limit"] == {"context": 2048, "output": 512}
    assert provider["models"][NAME]["modalities"]["input"] == ["text"]
