import fcntl
import json
import os
import shutil
import subprocess
import time

import pytest
from conftest import PROGRAM, ROOT, error_message, run_lockstep
from tensor_edits import break_embedding

FIXTURES = ROOT / "tests" / "fixtures" / "models"
MODEL = [FIXTURES / "qwen3.5-trained", "--device", "cpu", "--threads", "1", "--context", "512"]


def chat(name, max_tokens=40, **fields):
    body = {"messages": [{"role": "user", "content": "Tell me about the otter."}], "max_tokens": max_tokens, **fields}
    return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}


def jsonl(requests):
    return "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests)


def batch(text, *flags):
    return [json.loads(line) for line in run_lockstep("batch", *MODEL, "-", *flags, input=text).stdout.splitlines()]


def content(record):
    return record["response"]["body"]["choices"][0]["message"]["content"]


@pytest.fixture
def job(tmp_path):
    """The command for a small batch, its output file, and what an undisturbed run writes there."""
    (tmp_path / "in.jsonl").write_text(jsonl(chat(f"é{index}", 60 - 9 * index) for index in range(6)))
    output = tmp_path / "out.jsonl"
    command = ["batch", *MODEL, tmp_path / "in.jsonl", "-o", output]
    run_lockstep(*command)
    return command, output, output.read_bytes()


def test_results_keep_the_inputs_order_and_do_not_depend_on_how_many_run_at_once(job):
    command, output, whole = job
    records = [json.loads(line) for line in whole.splitlines()]
    assert [record["custom_id"] for record in records] == [f"é{index}" for index in range(6)]
    assert {(record["error"], record["response"]["status_code"]) for record in records} == {(None, 200)}
    run_lockstep(*command, "--overwrite", "--max-sequences", 1, "--speculation", "off", "--no-prefix-cache")
    assert output.read_bytes() == whole


def test_a_line_with_no_seed_gets_its_line_number():
    first, second, pinned = map(content, batch(jsonl([chat("a", 150), chat("b", 150), chat("c", 150, seed=2)])))
    assert first != second and second == pinned


def test_a_bare_body_finds_its_route():
    lines = [chat("a", 3)["body"], {"prompt": "The otter", "max_tokens": 3}, {"input": "Hi", "max_output_tokens": 3}]
    kinds = [record["response"]["body"]["object"] for record in batch(jsonl(lines))]
    assert kinds == ["chat.completion", "text_completion", "response"]


def test_a_bad_line_gets_an_error_record_with_its_line_number_and_the_rest_go_on(tmp_path):
    bad = {
        b'{"custom_id": "cut", "body": {': "not JSON",
        b'{"prompt": "caf\xe9"}': "not JSON",
        b"[1, 2]": "object",
        b'{"custom_id": "x", "body": {}}': "messages",
        b'{"url": "/v1/moderations", "body": {"input": "a"}}': "/v1/moderations",
        json.dumps(chat("hot", temperature=-1)).encode(): "temperature",
        json.dumps({"prompt": [7] * 600}).encode(): "512",
    }
    (tmp_path / "in.jsonl").write_bytes(b"\n".join([b"", *bad, json.dumps(chat("good", 3)).encode()]))
    result = run_lockstep("batch", *MODEL, tmp_path / "in.jsonl")
    *refused, good = map(json.loads, result.stdout.splitlines())
    for line, (record, cause) in enumerate(zip(refused, bad.values(), strict=True), 2):
        assert record["error"]["line"] == line and cause in record["error"]["message"]
    assert refused[5]["custom_id"] == "hot" and content(good) and "bad lines: 7" in result.stderr


def test_a_file_that_is_not_json_lines_is_refused_as_a_whole():
    assert "over several lines" in error_message("batch", *MODEL, "-", input=json.dumps([chat("a")], indent=2))
    assert "no requests" in error_message("batch", *MODEL, "-", input="\n\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_gives_the_same_output(job, encoding):
    command, output, whole = job
    source = command[-3]
    source.write_bytes(source.read_text().replace("\n", " \r\n\r\n").encode(encoding))
    run_lockstep(*command, "--overwrite")
    assert output.read_bytes() == whole


def test_a_run_that_is_killed_resumes_and_writes_the_same_file(tmp_path):
    (tmp_path / "in.jsonl").write_text(jsonl(chat(str(index), 100) for index in range(40)))
    output = tmp_path / "out.jsonl"
    command = ["batch", *MODEL, tmp_path / "in.jsonl", "--max-sequences", "2"]
    with subprocess.Popen([PROGRAM, *command, "-o", output], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (output.exists() and b"\n" in output.read_bytes()):
            time.sleep(0.002)
        process.kill()
    kept = output.read_bytes().count(b"\n")
    assert 0 < kept < 40
    assert f"{40 - kept} answered, {kept} kept" in run_lockstep(*command, "-o", output).stderr
    assert output.read_text() == run_lockstep(*command).stdout


def test_an_output_cut_anywhere_is_completed(job):
    command, output, whole = job
    joint = whole.index(b"\n") + 1
    for left in (whole[:5], whole[: joint - 1], whole[:joint], whole[: joint + 99] + bytes(500), whole):
        output.write_bytes(left)
        run_lockstep(*command)
        assert output.read_bytes() == whole


def test_lines_added_to_the_input_are_added_to_the_output(job):
    command, output, whole = job
    command[-3].write_text(command[-3].read_text() + jsonl([chat("late", 3)]))
    assert "1 answered, 6 kept" in run_lockstep(*command).stderr
    assert output.read_bytes().startswith(whole)


def test_an_unfinished_file_of_the_first_release_is_left_whole_and_the_message_says_why(tmp_path):
    earlier = (ROOT / "tests" / "fixtures" / "batch-0.1.0.jsonl").read_bytes()
    (tmp_path / "in.jsonl").write_text(jsonl([chat("a", 3), chat("b", 3)]))
    (tmp_path / "out.jsonl").write_bytes(earlier + earlier[:50])
    message = error_message("batch", *MODEL, tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    assert (
        "release of Lockstep has changed" in message and (tmp_path / "out.jsonl").read_bytes() == earlier + earlier[:50]
    )


def test_only_the_records_that_a_smaller_context_cut_or_refused_are_done_again(tmp_path):
    long = {"prompt": [5, 6, 7], "max_tokens": 300, "ignore_eos": True}
    anthropic = {"url": "/v1/messages", "body": {"messages": [{"role": "user", "content": "#" * 300}], "max_tokens": 2}}
    lines = [chat("a", 3), long, {**long, "max_tokens": 253}, {"prompt": [7] * 300}, anthropic, chat("b", 3)]
    (tmp_path / "in.jsonl").write_text(jsonl(lines))
    target, output = tmp_path / "target.jsonl", tmp_path / "out.jsonl"
    target.touch(mode=0o600)
    output.symlink_to(target)
    command = ["batch", *MODEL[:-2], tmp_path / "in.jsonl", "--context"]
    run_lockstep(*command, 256, "-o", output)
    limits = [json.loads(line).get("limited_by_context") for line in output.read_text().splitlines()]
    assert limits == [None, 256, None, 256, 256, None]
    assert "0 answered, 6 kept" in run_lockstep(*command, 256, "-o", output).stderr
    assert "3 answered, 3 kept" in run_lockstep(*command, 512, "-o", output).stderr
    assert "0 answered, 6 kept" in run_lockstep(*command, 256, "-o", output).stderr
    assert target.read_text() == run_lockstep(*command, 512).stdout and target.stat().st_mode & 0o777 == 0o600


def test_a_truncated_prompt_counts_as_limited_by_the_context():
    inputs = [[{"role": "user", "content": text} for text in texts] for texts in (["a"], ["#" * 600, "a"], ["#" * 600])]
    records = batch(jsonl({"input": items, "truncation": "auto", "max_output_tokens": 2} for items in inputs))
    outcomes = [(record["response"]["status_code"], record.get("limited_by_context")) for record in records]
    assert outcomes == [(200, None), (200, 512), (400, 512)]


def test_a_line_that_always_fails_costs_no_other_record(tmp_path):
    model = shutil.copytree(FIXTURES / "qwen3.5", tmp_path / "broken")
    break_embedding(model, token=9)
    (tmp_path / "in.jsonl").write_text(jsonl({"prompt": [5, token], "max_tokens": 3} for token in (8, 9, 10, 11)))
    output = tmp_path / "out.jsonl"
    command = ["batch", model, *MODEL[1:], tmp_path / "in.jsonl", "-o", output]
    assert "requests that failed: 1" in run_lockstep(*command, check=False).stderr
    first = output.read_bytes()
    assert [json.loads(line)["response"]["status_code"] for line in first.splitlines()] == [200, 500, 200, 200]
    again = run_lockstep(*command, check=False)
    assert again.returncode == 1 and "0 answered, 3 kept" in again.stderr and output.read_bytes() == first


def test_a_failed_or_damaged_record_is_replaced_in_its_place(job):
    command, output, whole = job
    records = whole.splitlines(keepends=True)
    records[1] = records[1].replace(b'"error":null', b'"error":{"code":"server_error"}')
    records[3] = records[3][:99] + bytes(40) + records[3][139:]
    output.write_bytes(b"".join(records[:5]))
    assert "3 answered, 3 kept" in run_lockstep(*command).stderr
    assert output.read_bytes() == whole


def test_half_a_surrogate_pair_reads_as_it_does_in_the_server():
    half, replaced = batch("".join(f'{{"prompt": "a\\{unit}", "seed": 1}}\n' for unit in ("ud83d", "ufffd")))
    assert half["response"]["body"]["choices"] == replaced["response"]["body"]["choices"]


def test_the_time_that_a_template_prints_does_not_follow_the_machines_zone(tmp_path):
    (tmp_path / "clock.jinja").write_text("{{ strftime_now('%d %H') }}{{ messages[0].content }}")
    command = ["batch", *MODEL, "-", "--chat-template", tmp_path / "clock.jinja"]
    line = jsonl([chat("a", 1, return_token_ids=True)])
    west, east = (run_lockstep(*command, input=line, env={**os.environ, "TZ": zone}) for zone in ("W+8", "E-13"))
    assert west.stdout == east.stdout and "prompt_token_ids" in west.stdout


def test_the_results_of_another_input_model_or_program_are_left_as_they_are(job):
    command, output, whole = job
    written_under = json.loads(whole.splitlines()[0])["response"]["body"]["system_fingerprint"]
    assert f"line 1 of {output} was written under the fingerprint {written_under}" in error_message(
        *command, "--kv-cache", 8
    )
    command[-3].write_text(command[-3].read_text().replace("é2", "changed"))
    assert "line 3 of" in error_message(*command)
    assert output.read_bytes() == whole
    output.write_text("notes")
    assert "--overwrite" in error_message(*command)
    assert output.read_text() == "notes"


def test_an_output_that_cannot_be_used_is_named_and_nothing_is_lost(job):
    command, output, whole = job
    assert "must not be the input" in error_message(*command[:-1], command[-3], "--overwrite", exit_code=2)
    assert "missing" in error_message("batch", "missing.gguf", *command[2:], "--overwrite")
    with output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another batch" in error_message(*command, "--overwrite")
    assert output.read_bytes() == whole
    assert "/dev/full" in error_message(*command[:-1], "/dev/full")
