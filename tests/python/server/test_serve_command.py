import json
import signal
import subprocess

import pytest
from conftest import ROOT, error_message

from .harness import CHAT, COMPLETIONS, Response, http_request, parse_events, question, wait_until

LONG = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}


def test_it_listens_on_loopback_and_warns_beyond_it(start_tiny, tiny):
    assert tiny.url.startswith("http://127.0.0.1:")
    assert "no API key" not in tiny.log()
    with start_tiny("--host", "0.0.0.0") as exposed:
        assert "no API key" in exposed.log()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_keys_from_flags_and_from_a_file_saved_on_windows(start_tiny, tmp_path, encoding):
    keys = tmp_path / "keys.txt"
    keys.write_bytes("first\r\n\r\n# a comment\r\n  second\t1 \r\n".encode(encoding))
    with start_tiny("--api-key-file", keys, "--api-key", "third", "--rate-limit", 2) as server:

        def statuses(key):
            return [server.post(COMPLETIONS, {"prompt": "a"}, {"x-api-key": key}).status for _ in range(3)]

        assert statuses("first") == statuses("third") == [200, 200, 429]
        assert statuses("second") == [200, 429, 429]
        assert statuses("fourth") == [401] * 3


def test_a_wrong_start_says_why(tiny, tiny_config, tmp_path):
    command = ["serve", tiny_config, "--format", "bf16"]
    assert f"port {tiny.port}: Address already in use" in error_message(*command, "--port", tiny.port)
    assert "add --api-key" in error_message(*command, "--rate-limit", 5, exit_code=2)
    keys = tmp_path / "keys.txt"
    for text, named in (("# none\n", "holds no API key"), ("a\nb fast\n", "line 2")):
        keys.write_text(text)
        assert named in error_message(*command, "--api-key-file", keys)
    assert "absent.gguf" in error_message("serve", tmp_path / "absent.gguf", "--port", 0)


def test_a_host_can_be_allowed(start_tiny):
    with start_tiny("--allow-host", "LLM.example") as server:
        hosts = ("llm.example:443", "other.example")
        assert [server.get("/v1/models", {"Host": host}).status for host in hosts] == [200, 403]
        page = {"Host": "llm.example", "Origin": "https://llm.example"}
        assert server.post("/tokenize", {"prompt": "a"}, page).status == 200


def test_the_name_and_the_template_can_be_replaced(start_tiny, tmp_path):
    template = tmp_path / "plain.jinja"
    template.write_text("Q: {{ messages[0].content }}")
    with start_tiny("--served-name", "mine", "--chat-template", template) as server:
        answer = server.ask(CHAT, {**question(CHAT), "max_tokens": 1, "return_token_ids": True})
        assert answer["model"] == "mine"
        assert server.ask("/detokenize", {"tokens": answer["prompt_token_ids"]})["prompt"] == "Q: Hello"


def test_sigterm_lets_a_reply_finish(start_tiny):
    with start_tiny() as server, server.connect(http_request(COMPLETIONS, {**LONG, "max_tokens": 2000})) as stream:
        server.wait_for(running_sequences=1)
        server.process.terminate()
        assert parse_events(Response.read(stream).text)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(30) == 0
        assert server.log().index("finishing the requests") < server.log().index(f"{COMPLETIONS} 200")


def test_a_second_signal_ends_replies_at_once(start_tiny):
    with start_tiny() as server, server.connect(http_request(COMPLETIONS, {**LONG, "n": 64})) as stream:
        wait_until(lambda: server.metrics()["running_sequences"] > 0)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: server.get("/ready").status == 503)
        server.process.send_signal(signal.SIGINT)
        assert "shutting down" in parse_events(Response.read(stream).text)[-1]["error"]["message"]
        assert server.process.wait(30) == 0


def test_the_benchmark_reports_every_load(tiny_config):
    command = [ROOT / "bench/serve", tiny_config, "--format", "bf16", "--streams", "1", "4", "--rounds", "1"]
    report = json.loads(subprocess.check_output([*command, "--device", "cpu", "--threads", "1", "--tokens", "500"]))
    assert [row["streams"] for row in report["rows"]] == [1, 4]
    assert all(0 < row["first_token_ms"]["p50"] <= row["first_token_ms"]["p99"] for row in report["rows"])
    assert report["same_reply_at_every_load"]
    assert report["share_of_bench"] > 0


def test_the_benchmark_reports_what_schemas_cost(tiny_config, tmp_path):
    command = [ROOT / "bench/serve", tiny_config, "--format", "bf16", "--streams", "4", "--rounds", "1"]
    command += ["--device", "cpu", "--threads", "1", "--tokens", "500"]
    mixed = json.loads(subprocess.check_output([*command, "--mixed"]))
    assert (mixed["with_schema"], mixed["with_penalties"]) == (1, 1)
    assert mixed["mixed_share_of_plain"] > 0

    schema = tmp_path / "schema.json"
    schema.write_text('{"type": "string"}')
    assert json.loads(subprocess.check_output([*command, "--beside", schema]))["share_of_alone"]["schema.json"] > 0
    schema.write_text('{"$ref": "#/nowhere"}')
    assert b"refused" in subprocess.run([*command, "--beside", schema], capture_output=True).stderr
