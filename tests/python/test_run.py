"""run, score, verify and bench, as a user calls them."""

import itertools
import json
import math
import signal
import subprocess

import pytest
from conftest import PROGRAM, ROOT, error_message, run_lockstep

FIXTURES = ROOT / "tests" / "fixtures" / "models"
FAMILIES = ["llama", "qwen2.gguf", "qwen3", "qwen3-moe.gguf", "qwen3.5", "qwen3.5.gguf", "qwen3.5-moe"]
FAMILIES += ["gemma4", "gemma4-moe.gguf", "kimi-linear.gguf", "glm5", "mistral", "gpt-oss"]
FAMILIES += ["gemma3.gguf", "gemma4-e2b"]
TRAINED = FIXTURES / "qwen3.5-trained"
QUESTION = "Tell me about the otter."


def report(*arguments, **options):
    return json.loads(run_lockstep(*arguments, "--json", **options).stdout)


def commas(ids):
    return ",".join(map(str, ids))


@pytest.mark.parametrize("family", FAMILIES)
def test_score_returns_the_logprob_bits_of_run_at_every_chunk_size(device, family):
    model = [FIXTURES / family, *device, "--context", 256]
    reply = report("run", *model, QUESTION, "-n", 70, "--ignore-eos", "--temperature", 1, "--seed", 1)
    prompt = reply["prompt_ids"]

    def score(ids, rows):
        scored = report("score", *model, "--ids", commas(ids + reply["ids"]), "--step-rows", rows)
        assert scored["fingerprint"] == reply["fingerprint"] and scored["logprobs"][0] is None
        return scored["logprobs"][len(prompt) :]

    assert len(reply["logprobs"]) == 70
    for rows in (1, 7, 64, 256):
        assert score(prompt, rows) == reply["logprobs"]
    control = score([prompt[0] + 1, *prompt[1:]], 7)
    assert sum(a != b for a, b in zip(control, reply["logprobs"], strict=True)) > 35


@pytest.mark.parametrize("family", FAMILIES)
def test_verify_passes(device, family):
    result = report("verify", FIXTURES / family, *device, *(["--longest-prompt", 100] if "cpu" in device else []))
    verdicts = {condition["name"]: condition["result"] for condition in result["conditions"]}
    assert result["passed"] and verdicts["staggered load"] == verdicts["drafts of 6"] == "ok"
    assert verdicts["adapter control"] == verdicts["mixed adapters"] == "ok"
    assert verdicts["MTP drafts"] == ("ok" if "3.5" in family or family == "glm5" else "n/a")
    on_gpu = ["graphs on", "graphs off", "host tier", "grids for 66 SMs", "grids for 114 SMs"]
    assert {verdicts[name] for name in (on_gpu if "cuda" in device else ["2 threads", "portable kernels"])} == {"ok"}


def test_a_real_model_answers_and_its_reply_scores_to_the_same_bits(device, real_model):
    reply = report("run", real_model, *device, "What is the capital of France?", "--temperature", 0, "-n", 24)
    assert "Paris" in reply["text"]
    scored = report("score", real_model, *device, "--ids", commas(reply["prompt_ids"] + reply["ids"]))
    assert scored["logprobs"][len(reply["prompt_ids"]) :] == reply["logprobs"]


def test_an_8_bit_cache_has_its_own_fingerprint_and_nearly_the_same_perplexity(device):
    story = run_lockstep("run", TRAINED, *device, QUESTION, "--seed", 1, "-n", 200).stdout
    text = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n{story.strip()}"
    wide, narrow = (report("score", TRAINED, *device, "--file", "-", "--kv-cache", n, input=text) for n in (16, 8))
    assert wide["fingerprint"] != narrow["fingerprint"] and wide["logprobs"] != narrow["logprobs"]
    assert narrow["perplexity"] == pytest.approx(wide["perplexity"], rel=0.005)
    assert wide["perplexity"] == pytest.approx(math.exp(-sum(wide["logprobs"][1:]) / (len(wide["ids"]) - 1)))


@pytest.mark.parametrize("command", ["run", "score"])
def test_a_prompt_that_is_too_long_is_refused_with_both_numbers(command):
    message = error_message(command, TRAINED, "--ids", commas([7] * 300), "--context", 256)
    assert "300 tokens" in message and "256 tokens" in message


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["run", TRAINED, ""], "empty"),
        (["run", TRAINED, "--ids", "1,320"], "320"),
        (["run", TRAINED, "hello", "--ids", "1"], "only one"),
        (["run", TRAINED, "hello", "--raw", "--system", "Be brief."], "--system"),
        (["score", TRAINED], "--ids or --file"),
    ],
)
def test_a_wrong_call_names_its_cause(arguments, named):
    assert named in error_message(*arguments, exit_code=2)


def test_the_seed_decides_a_sampled_reply_and_the_streamed_text_is_the_reported_text():
    first, again, other = (report("run", TRAINED, QUESTION, "-n", 150, "--seed", seed) for seed in (1, 1, 2))
    assert first == again and first["ids"] != other["ids"]
    assert run_lockstep("run", TRAINED, QUESTION, "-n", 150, "--seed", 1).stdout == first["text"] + "\n"


def test_a_stop_string_ends_the_reply_before_itself():
    reply = report("run", TRAINED, QUESTION, "--temperature", 0, "--stop", " in the")
    assert (reply["text"].split()[-1], reply["finish_reason"]) == ("lives", "stop")


def test_a_chat_keeps_its_history_until_it_is_cleared():
    typed = f"{QUESTION}\r\n\nTell me about the owl.\n/clear\n{QUESTION}\n"
    result = run_lockstep("run", TRAINED, "-n", 20, "--seed", 1, "--json", input=typed)
    first, second, cleared = map(json.loads, result.stdout.splitlines())
    assert second["prompt_ids"][: len(first["prompt_ids"])] == first["prompt_ids"]
    assert len(second["prompt_ids"]) > 2 * len(first["prompt_ids"]) and cleared == first


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "prompt.txt").write_bytes("Tell me\r\nabout the otter.\r\n".encode(encoding))
    saved = report("run", TRAINED, "--file", tmp_path / "prompt.txt", "-n", 1)
    assert saved["prompt_ids"] == report("run", TRAINED, "Tell me\nabout the otter.", "-n", 1)["prompt_ids"]


def test_ctrl_c_ends_a_reply():
    command = [PROGRAM, "run", TRAINED, QUESTION, "--ignore-eos", "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        log = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and b"cancelled" in log


def test_bench_measures_every_kind_of_row(device):
    rows = ["-p", 64, "-n", 16, "-d", 32, "-b", "1,4", "--verify-step", "--second-turn", 600, "-r", 1]
    result = report("bench", TRAINED, *device, *rows, "--speculation", "mtp", "--draft-length", 2)
    assert min(result["prefill_tok_s"], result["decode_tok_s"], result["ceiling_share"]) > 0
    assert [row["sequences"] for row in result["decode"]] == [1, 4]
    assert result["decode"][0]["speculation"]["drafted"] > 0 and result["verify_step"][0]["ratio"] > 0
    assert result["second_turn"][0]["cached_tokens"] >= 598


def test_bench_times_wide_steps_and_refuses_those_that_do_not_fit(device):
    rows = ["bench", TRAINED, *device, "-p", 0, "-n", 0, "-d", 200, "--wide-step", 9]
    [row] = report(*rows)["wide_step"]
    assert (row["depth"], row["tokens"]) == (200, 9)
    assert min(row["plain_s"], row["one_sequence_s"], row["sequences_s"]) > 0
    refused = run_lockstep(*rows, "--max-sequences", 8, check=False)
    assert refused.returncode == 1 and "steps of 9 x 1 tokens" in refused.stderr


def test_bench_accounts_for_every_row_and_moment_of_a_workload(device):
    result = report("bench", TRAINED, *device, "-w", "6x100x20", "-w", "2x300x1", "--timeline", "-r", 1)
    assert "prefill" not in result and "decode" not in result
    replies, prompts = result["workloads"]
    assert replies["tok_s"] == pytest.approx(6 * 20 / replies["seconds"])
    assert prompts["tok_s"] == pytest.approx(2 * 300 / prompts["seconds"]) and prompts["later_token_ms"] is None
    timeline = replies["timeline"]
    steps = [entry for entry in timeline if entry["kind"].endswith("steps")]
    assert len(steps) == replies["steps"] and sum(step["rows"] for step in steps) == 6 * (100 + 19)
    assert sum(entry["kind"] == "slots copied" for entry in timeline) == 6
    assert all(a["start_s"] + a["seconds"] <= b["start_s"] + 1e-6 for a, b in itertools.pairwise(timeline))
    assert replies["idle_s"] + sum(entry["seconds"] for entry in timeline) >= timeline[-1]["start_s"]


def test_bench_spreads_arrivals_over_time(device):
    (run,) = report("bench", TRAINED, *device, "-w", "20x8x2", "--rate", 50, "-r", 1)["workloads"]
    assert run["seconds"] > 0.2 and run["reply_tokens"] == 40


@pytest.mark.parametrize("name", ["saturate", "4x8", "4x8x0", "4x8x2x1", "x8x2", "99999999999x8x2"])
def test_bench_lists_the_workloads_when_it_gets_another(name):
    assert "saturated" in error_message("bench", TRAINED, "-w", name, exit_code=2)


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_a_huge_prompt_is_refused_before_it_is_all_tokenized(flags):
    model = [TRAINED, "--device", "cpu", "--context", 256]
    message = error_message("run", *model, "--file", "-", *flags, input="otter " * 1_000_000)
    assert "has at least" in message and "maximum context length is 256 tokens" in message
