"""What all commands share: help, wrong calls, completion, colour, full disks and files as users save them."""

import json
import os
import pty
import re
import shlex
import subprocess

import pytest
from conftest import PROGRAM, ROOT, TINY_MODELS, error_message, run_lockstep

MODEL = TINY_MODELS / "qwen3.gguf"


@pytest.fixture(scope="module")
def helps():
    listing = run_lockstep("--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    return {name: run_lockstep(name, "--help").stdout for name in re.findall(r"^  (\w+)", listing, re.MULTILINE)}


def assert_known_flags(line, helps):
    words = shlex.split(re.split(r" [|>#] |\)", line)[0])
    known = re.findall(r"(?<![\w-])--?[a-z][\w-]*", helps[words[1]].split("\nExamples:")[0])
    assert [word for word in words if re.match("--?[a-z]", word) and word not in [*known, "--help"]] == [], line


def test_every_command_has_examples_that_use_its_flags(helps):
    assert {"run", "score", "tokenize", "template", "pull", "info", "twin", "bench", "serve"} <= set(helps)
    for name, text in helps.items():
        examples = re.findall(f"lockstep {name}.*", text.split("\nExamples:\n")[1])
        assert examples
        for example in examples:
            assert_known_flags(example, helps)


def test_the_manual_names_every_command_and_only_real_flags(helps):
    assert [name for name in helps if f"`{name}" not in (ROOT / "docs/reference/cli.md").read_text()] == []
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        text = page.read_text()
        for line in re.findall(r"^(?:build/bin/)?(lockstep [a-z]+.*)", text.replace("\\\n", ""), re.MULTILINE):
            assert_known_flags(line, helps)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["srve"], "did you mean serve?"),
        (["run"], "MODEL is required"),
        (["run", MODEL, "--temprature", 0], "did you mean --temperature?"),
        (["run", MODEL, "--temperature"], "--temperature: 1 required value missing"),
        (["run", MODEL, "--temperature", "warm"], "--temperature"),
        (["run", MODEL, "--temperature", "nan"], "--temperature"),
        (["run", MODEL, "--top-p", 2], "--top-p: the value must be between 0 and 1, not 2"),
        (["run", MODEL, "--repetition-penalty", 0], "--repetition-penalty: the value must be above 0"),
        (["run", MODEL, "--threads", "-2"], "--threads: Value -2 not in range"),
        (["run", MODEL, "--draft-length", "010"], "--draft-length: Value 10 not in range"),
        (["run", MODEL, "--seed", "-1"], "--seed"),
        (["run", MODEL, "--seed", 2**64], "--seed"),
        (["run", MODEL, "--ids", "1,x"], "--ids"),
        (["run", MODEL, "--ids", "1,,2"], "--ids"),
        (["run", MODEL, "--memory-limit", "lots"], "--memory-limit: 'lots' is not a size"),
        (["run", MODEL, "--speculation", "eagle"], "--speculation: eagle not in {auto,off,ngram,mtp}"),
        (["run", MODEL, "--json=no"], "json"),
        (["run", MODEL, "--device", "cude"], "cuda"),
        (["run", MODEL, "two", "words"], "quote"),
        (["twin", TINY_MODELS / "qwen3", "--format", "q4_km"], "q4_k_m"),
    ],
)
def test_a_wrong_call_exits_with_2_and_says_what_to_type(arguments, cause):
    assert cause in error_message(*arguments, exit_code=2)


def test_help_fits_a_hundred_columns(helps):
    assert [line for text in helps.values() for line in text.split("Examples:")[0].split("\n") if len(line) > 100] == []


def test_other_spellings_of_a_value_mean_the_same():
    def reply(*flags):
        return run_lockstep("run", MODEL, "--json", "--context", 64, *flags).stdout

    plain = reply("--ids", "5,8,10", "--seed", 10, "-n", 8, "--kv-cache", 16, "--speculation", "off")
    assert reply("--ids", "[5, 08, 010]", "--seed", "010", "-n08", "--speculation", "OFF") == plain
    assert reply("--ids", 5, "--ids=8,10", "--seed", 3, "--seed=10", "--max-tokens", 8) == plain
    assert reply("--ids", "5,8,10", "--seed", 8, "-n", 8) != plain


@pytest.mark.parametrize("text", ["++", "%%", "{}", "[a,b]", "007", "run", "-x"])
def test_text_that_means_something_to_a_parser_stays_text(text):
    assert (
        run_lockstep("tokenize", MODEL, "--", text).stdout
        == run_lockstep("tokenize", MODEL, "--file", "-", input=text).stdout
    )


def test_no_flag_takes_an_empty_value_for_none(helps):
    required = {"batch": [MODEL, "-"], "check": [], "connect": ["codex"], "template": [MODEL, "--request", "-"]}
    required |= {name: [MODEL, "--format", "q8_0"] for name in ("twin", "quantize")}
    tried = set()
    for command, text in helps.items():
        for flag in set(re.findall(r"^ +(?:-\w, *)?(--[\w-]+) [A-Z]", text, re.MULTILINE)) - {"--system"}:
            message = error_message(command, flag, "", *required.get(command, [MODEL]), exit_code=2)
            assert f"{flag}: the value is empty" in message
            tried.add(flag)
    assert {"--api-key", "--api-key-file", "--host", "--output", "--file", "--logits", "--stop", "--format"} <= tried
    assert "--api-key: the value is empty" in error_message("serve", MODEL, "--api-key=", "--quiet", exit_code=2)
    assert "is empty" in error_message("run", MODEL, "--chat-template", os.devnull, exit_code=2)


def test_an_empty_system_message_is_a_message(tmp_path):
    template = tmp_path / "roles.jinja"
    template.write_text("{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}")

    def prompt_ids(*flags):
        result = run_lockstep("run", MODEL, "Hi", "-n", 1, "--json", "--chat-template", template, *flags)
        return json.loads(result.stdout)["prompt_ids"]

    assert len(prompt_ids("--system", "")) > len(prompt_ids())


@pytest.mark.parametrize("command", ["run", "score"])
def test_a_prompt_that_is_too_long_is_refused_with_both_numbers(command):
    text = "x y " * 100
    count = len(json.loads(run_lockstep("tokenize", MODEL, text).stdout))
    message = error_message(command, MODEL, "--file", "-", "--context", 64, *["--raw"] * (command == "run"), input=text)
    assert str(count) in message and "64" in message


def test_a_missing_gpu_is_explained():
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    assert "cannot use CUDA: " in error_message("run", MODEL, "Hi", "--device", "cuda", env=hidden)
    assert "cannot use CUDA: " in error_message("run", MODEL, "Hi", "--device", "cuda:1", env=hidden)
    assert "using the CPU and no GPU: " in run_lockstep("run", MODEL, "Hi", "-n", 1, env=hidden).stderr


@pytest.mark.parametrize("name", ["cuda:", "cuda:-1", "cuda:0;1", "cuda:99999999999", "cpu:0"])
def test_a_malformed_device_is_refused(name):
    assert f"cuda:N,M, reference, not '{name}'" in error_message("run", MODEL, "Hi", "--device", name, exit_code=2)


def test_control_characters_in_a_name_cannot_forge_a_line():
    assert r"a\nerror: b\x1b[0m" in error_message("info", "a\nerror: b\x1b[0m")


@pytest.mark.parametrize("arguments", [["--help"], ["tokenize", MODEL, "Hi"], ["run", MODEL, "Hi", "-n", "8"]])
def test_a_full_disk_is_an_error(arguments):
    with open("/dev/full", "w") as full:
        result = subprocess.run([PROGRAM, *arguments], stdout=full, stderr=subprocess.PIPE, encoding="utf-8")
    assert result.returncode == 1 and re.search("error: .*(disk is full|No space left)", result.stderr)


def test_colour_appears_only_on_a_terminal():
    def on_terminal(**settings):
        reader, terminal = pty.openpty()
        subprocess.run([PROGRAM, "nonsense"], stderr=terminal, env={"TERM": "xterm", **settings})
        shown = os.read(reader, 1000)
        os.close(reader)
        os.close(terminal)
        return shown

    assert b"31merror" in on_terminal()
    assert b"31m" not in on_terminal(NO_COLOR="1")
    assert b"\x1b" not in on_terminal(TERM="dumb")
    assert "\x1b" not in run_lockstep("nonsense", check=False).stderr


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("tok", "tokenize"), ("run m --temp", "--temperature"), ("run m --device c", "cpu cuda"), ("run ./", "")],
)
def test_bash_completes_commands_flags_and_choices(typed, offered):
    script = run_lockstep("completion", "bash").stdout
    script += f"COMP_WORDS=(lockstep {typed}); COMP_CWORD={len(typed.split())}; _lockstep; echo ${{COMPREPLY[*]}}"
    assert subprocess.check_output(["bash", "-c", script], encoding="utf-8").strip() == offered


REQUEST = json.dumps({"messages": [{"role": "user", "content": "щ🦊"}]}, indent=1, ensure_ascii=False)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["run", MODEL, "-n", 4, "--seed", 1, "--json", "--file"], "Two lines\nof щ🦊\n"),
        (["score", MODEL, "--file"], "Two lines\n\nof щ🦊\n"),
        (["template", MODEL, "--request"], f"\n{REQUEST}\n\n"),
        (["run", MODEL, "Hi", "-n", 4, "--seed", 1, "--json", "--chat-template"], "щ\n{{ messages[0].content }}\n:"),
    ],
    ids=["prompt", "scored text", "request", "chat template"],
)
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, arguments, text):
    def output(content, encoding):
        (tmp_path / "input").write_bytes(content.encode(encoding))
        return run_lockstep(*arguments, tmp_path / "input").stdout

    clean = output(text, "utf-8")
    assert output(text.replace("щ", "z"), "utf-8") != clean
    for encoding in ["utf-8", "utf-16-le", "utf-16-be"]:
        assert output("\ufeff" + text.replace("\n", "\r\n"), encoding) == clean
