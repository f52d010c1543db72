"""`lockstep template` against transformers, byte for byte."""

import datetime
import json
import resource
import subprocess

import pytest
from conftest import PROGRAM, ROOT, error_message
from conversations import QUESTION, REQUESTS
from jinja2.sandbox import SandboxedEnvironment
from transformers.utils import chat_template_utils

NOW = 1_767_225_600 + 40 * 3600
COMMON = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
OWN_TEMPLATES = ROOT / "tests" / "fixtures" / "templates"


class FixedClock(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return cls.fromtimestamp(NOW, tz)


class LenientEnvironment(SandboxedEnvironment):
    """Allows the two things that Lockstep does and transformers refuses: changing a container, and from_json."""

    def __init__(self, **options):
        super().__init__(**options)
        self.filters["from_json"] = json.loads


@pytest.fixture(autouse=True)
def reference_settings(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "ImmutableSandboxedEnvironment", LenientEnvironment)
    monkeypatch.setattr(chat_template_utils, "datetime", FixedClock)


def pytest_generate_tests(metafunc):
    if "published" in metafunc.fixturenames:
        folder = metafunc.config.getoption("templates")
        skip = pytest.mark.skip(f"there are no published templates in {folder}; name a folder with --templates")
        paths = [pytest.param(path, id=path.stem) for path in sorted(folder.glob("*.jinja"))]
        metafunc.parametrize("published", paths or [pytest.param(None, marks=skip)])


def theirs(source, request):
    """The prompt, or None if the template refuses the request."""
    variables = COMMON | request
    try:
        prompts, _ = chat_template_utils.render_jinja_template(
            [variables.pop("messages")], chat_template=source, **variables
        )
    except Exception:
        return None
    return prompts[0]


def ours(template, request):
    command = [PROGRAM, "template", template, "--request", "-", "--time", str(NOW)]
    result = subprocess.run(command, input=json.dumps(COMMON | request).encode(), capture_output=True, timeout=120)
    assert result.returncode in (0, 1), result.stderr
    return result.stdout.decode() if result.returncode == 0 else None


def assert_same_prompts(template, source):
    expected = {name: theirs(source, request) for name, request in REQUESTS.items()}
    assert any(expected.values()), "transformers renders none of the requests"
    for name, request in REQUESTS.items():
        assert ours(template, request) == expected[name], name


def test_published_template(published):
    assert_same_prompts(published, published.read_text())


@pytest.mark.parametrize("name", ["thinking.jinja", "alternating.jinja"])
def test_own_template(name):
    assert_same_prompts(OWN_TEMPLATES / name, (OWN_TEMPLATES / name).read_text())


def test_template_of_a_real_model(real_model):
    assert_same_prompts(real_model, json.loads((real_model / "tokenizer_config.json").read_text())["chat_template"])


def language_cases(name):
    return (OWN_TEMPLATES / name).read_text().splitlines()


VARIABLES = {
    "messages": [QUESTION],
    "text": " Añ b\tc 🦊\n",
    "numbers": [3, 1, 2, 1],
    "people": [{"name": "bo", "age": 7}, {"name": "Al", "age": 30, "pet": {"kind": "cat"}}, {"name": "Cy", "age": 7}],
    "record": {"z": None, "a": [True, 1.0, 1e22, 'it\'s "é"\n\x01'], "items": {}},
}


@pytest.mark.parametrize("line", language_cases("language.txt"))
def test_language(tmp_path, line):
    source = line.replace("⏎", "\n")
    (tmp_path / "case.jinja").write_text(source)
    expected = theirs(source, VARIABLES)
    assert expected is not None
    assert ours(tmp_path / "case.jinja", VARIABLES) == expected


@pytest.mark.parametrize("line", language_cases("mistakes.txt"))
def test_mistakes_are_refused(tmp_path, line):
    (tmp_path / "case.jinja").write_text(line)
    assert (theirs(line, VARIABLES), ours(tmp_path / "case.jinja", VARIABLES)) == (None, None)


def refusal(tmp_path, source):
    def cap_resources():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    (tmp_path / "case.jinja").write_text(source)
    return error_message("template", tmp_path / "case.jinja", "--request", "-", input="{}", preexec_fn=cap_resources)


def test_errors_name_the_line_or_repeat_the_message(tmp_path):
    assert "line 3" in refusal(tmp_path, "a\n\n{% if %}")
    assert "line 2" in refusal(tmp_path, "a\n{{ missing.field }}")
    assert refusal(tmp_path, "{{ raise_exception('No images.') }}").endswith(": No images.")


EXCESSES = {
    "loops": ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps of work"),
    "range": ("{{ range(10 ** 9) }}", "range of more than"),
    "repetition": ("{{ 'a' * 10 ** 12 }}", "MiB of memory"),
    "doubling": ("{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "MiB"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "levels deep"),
    "brackets": ("{{ " + "[" * 100_000 + "]" * 100_000 + " }}", "levels deep"),
    "cycle": ("{% set a = [] %}{{ a.append(a) }}{{ a | tojson }}", "levels deep"),
    "size": ("a" * (2 << 20), "longer than"),
}


@pytest.mark.parametrize("name", EXCESSES)
def test_limits(tmp_path, name):
    source, cause = EXCESSES[name]
    assert cause in refusal(tmp_path, source)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    source = (OWN_TEMPLATES / "thinking.jinja").read_text()
    (tmp_path / "saved.jinja").write_text(source, encoding=encoding, newline="\r\n")
    assert ours(tmp_path / "saved.jinja", REQUESTS["two calls"]) == theirs(source, REQUESTS["two calls"])
