"""Unchanged TRL trains against `lockstep serve`, and the run can be repeated bit for bit."""

import json
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from statistics import fmean

ROOT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 12


@contextmanager
def serving(folder):
    flags = ["--device", "cpu", "--port", "0", "--weights-folder", folder, "--logprobs-mode", "processed_logprobs"]
    with subprocess.Popen([ROOT / "build/bin/lockstep", "serve", MODEL, *flags], stdout=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline().rsplit(b":", 1)[1])
        finally:
            server.terminate()


@contextmanager
def sent(port, method, path, body):
    connection = HTTPConnection("127.0.0.1", port)
    try:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            yield response
    finally:
        connection.close()


@contextmanager
def crowding(port):
    """A proxy that has other replies, from the adapter and from the base model, under way during each rollout."""
    crowded = []

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with ExitStack() as others:
                if self.path == "/v1/completions":
                    rollout = json.loads(body)
                    for model, prompt in [(MODEL, rollout["prompt"][0]), (rollout["model"], "Once upon a time")]:
                        fields = {
                            "model": model,
                            "prompt": prompt,
                            "max_tokens": -1,
                            "ignore_eos": True,
                            "stream": True,
                        }
                        stream = others.enter_context(sent(port, "POST", self.path, json.dumps(fields)))
                        crowded.append(stream.readline().startswith(b"data: "))
                with sent(port, self.command, self.path, body) as response:
                    reply = response.read()
            self.send_response(response.status)
            self.send_header("Content-Length", len(reply))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST = forward

    with HTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield proxy.server_port
        finally:
            proxy.shutdown()
    assert crowded == [True] * 2 * STEPS


def test_grpo_learns_and_repeats_itself_beside_other_traffic(tmp_path, run_example):
    def train(name, port):
        print(run_example("trl/grpo.py", tmp_path / name, "--server", f"http://127.0.0.1:{port}", "--steps", STEPS))
        rollouts = [json.loads(line) for line in (tmp_path / name / "rollouts.jsonl").read_text().splitlines()]
        return rollouts, (tmp_path / name / "adapter_model.safetensors").read_bytes()

    with serving(tmp_path) as port:
        rollouts, adapter = train("alone", port)
    # The first and the last four steps each ask every question once.
    first, last = (fmean(each["reward"] for each in part) for part in (rollouts[:64], rollouts[-64:]))
    assert len(rollouts) == 16 * STEPS and last > first + 0.2

    with serving(tmp_path) as port, crowding(port) as proxy:
        again, adapter_again = train("crowded", proxy)
    assert again == rollouts
    assert adapter_again == adapter


def test_scoring_equals_generation_and_pytorch_is_near(run_example):
    table = run_example("trl/logprob_gap.py")
    print(table)
    ours, fp32, bf16 = (line[20:].split() for line in table.splitlines()[1:])
    assert ours[:3] == ["1024", "of", "1024"]
    assert 0 < float(fp32[3]) < float(bf16[3]) < 0.1
