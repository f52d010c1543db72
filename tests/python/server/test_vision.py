"""Tiny models that see, from a request to its logprobs. tests/model/vision_test.cc holds them to transformers."""

import json
import shutil

import pytest
from conftest import ROOT, error_message, run_lockstep
from lockstep import LLM, SamplingParams
from mock_hub import REPOSITORY

from .harness import CHAT
from .pictures import address_part, image_part, noise, saved

MODELS = ROOT / "tests" / "fixtures" / "vision"
QWEN, MMPROJ = MODELS / "qwen3-vl", MODELS / "mmproj-qwen3-vl.gguf"
SIZES = ["--context", 1024, "--max-sequences", 4, "--host-cache", 0]


def chat(server, seed):
    """The tokens that were cached, and the logprobs. Every seed gives other pixels of one size."""
    content = [image_part(CHAT, saved(noise(seed=seed))), {"type": "text", "text": "The fox found a key. " * 40}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4, "seed": 1, "logprobs": True}
    answer = server.ask(CHAT, body)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["choices"][0]["logprobs"]


@pytest.fixture
def picture(tmp_path):
    (tmp_path / "picture.png").write_bytes(saved(noise()))
    return ["What is this?", "--image", tmp_path / "picture.png", "-n", 4, "--temperature", 0, "--device", "cpu"]


def describe(model, picture, *flags):
    return json.loads(run_lockstep("run", model, *picture, "--json", *flags).stdout)


@pytest.fixture
def gguf(tmp_path):
    (tmp_path / "models").mkdir()
    run_lockstep("quantize", QWEN, "--format", "bf16", "-o", tmp_path / "models" / "model-BF16.gguf")
    return tmp_path / "models" / "model-BF16.gguf"


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_after_a_restart_an_image_is_cached_and_another_of_its_size_is_not(start_lockstep, tmp_path, name, device):
    def serve(*flags):
        return start_lockstep(MODELS / name, *SIZES, *flags, device=device[1])

    with serve("--no-prefix-cache") as server:
        first, second = (chat(server, seed)[1] for seed in (1, 2))
    assert first != second
    with serve("--cache-folder", tmp_path) as server:
        chat(server, 1)
    with serve("--cache-folder", tmp_path) as server:
        (other_cached, other), (cached, same) = chat(server, 2), chat(server, 1)
    assert (same, other) == (first, second)
    assert other_cached < 16 and cached > 200


def test_batch_and_python_see_what_run_sees(picture, tmp_path):
    expected, path = describe(QWEN, picture), picture[2]

    def question(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": picture[0]}]}]

    line = {"messages": question(address_part(CHAT, path.name)), "max_tokens": 4, "temperature": 0, "logprobs": True}
    record = run_lockstep("batch", QWEN, "-", "--device", "cpu", "--image-folder", tmp_path, input=json.dumps(line))
    scores = json.loads(record.stdout)["response"]["body"]["choices"][0]["logprobs"]["content"]
    assert [score["logprob"] for score in scores] == pytest.approx(expected["logprobs"], rel=1e-7)

    with LLM(QWEN, device="cpu", max_model_len=1024, quiet=True) as llm:
        parts = [{"type": "image", "image": image} for image in (path, path.read_bytes(), noise(), noise(seed=1))]
        parts.insert(0, {"type": "image_pil", "image_pil": noise()})
        results = llm.chat([question(part) for part in parts], SamplingParams(max_tokens=4, temperature=0))
        same = [one.outputs[0].token_logprobs == pytest.approx(expected["logprobs"], rel=1e-7) for one in results]
        assert same == [True, True, True, True, False]
        with pytest.raises(ValueError, match="is a path"):
            llm.chat(question({"type": "image", "image": str(path)}))


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma4", "smolvlm"])
def test_fewer_image_tokens_make_a_shorter_prompt(picture, name):
    usual, fewer = (describe(MODELS / name, picture, *flags) for flags in ([], ["--max-image-tokens", 12]))
    assert len(fewer["prompt_ids"]) < len(usual["prompt_ids"]) - 20


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma4"])
def test_a_split_model_sees_the_same(picture, name):
    whole, split = (describe(MODELS / name, picture, "--pipeline-parallel-size", stages) for stages in (1, 2))
    assert split["logprobs"] == whole["logprobs"]


def test_without_its_tower_a_model_is_the_one_that_was_saved_without(picture, tmp_path):
    folder = shutil.copytree(QWEN, tmp_path / QWEN.name)
    (folder / "preprocessor_config.json").unlink()
    text = ["Hello", "-n", 1, "--device", "cpu"]
    assert describe(folder, text)["fingerprint"] == describe(QWEN, text, "--no-images")["fingerprint"]
    assert "no preprocessor_config.json" in run_lockstep("run", folder, *picture, check=False).stderr
    assert "loaded with --no-images" in run_lockstep("run", QWEN, *picture, "--no-images", check=False).stderr


def test_a_tower_that_cannot_be_used_leaves_the_text_model(picture, tmp_path):
    folder = shutil.copytree(QWEN, tmp_path / QWEN.name)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["hidden_act"] = "relu"
    (folder / "config.json").write_text(json.dumps(config))
    assert "hidden_act" in run_lockstep("run", folder, "Hello", "-n", 1, "--device", "cpu").stderr
    assert run_lockstep("run", folder, *picture, check=False).returncode != 0


def test_a_tower_that_does_not_fit_is_left_out():
    def info(*flags):
        sizes = ["--context", 256, "--max-sequences", 1]
        return json.loads(run_lockstep("info", QWEN, "--device", "cpu", "--json", *sizes, *flags).stdout)

    blind = info("--no-images")
    least = blind["memory"]["total_bytes"] - blind["memory"]["cache_bytes"] + 256 * blind["memory"]["bytes_per_token"]
    tight = info("--memory-limit", least + 100_000)
    assert (info()["images"], tight["images"], tight["fingerprint"]) == (True, False, blind["fingerprint"])


def test_an_mmproj_beside_a_model_is_taken_only_if_it_has_the_models_name(picture, gguf):
    expected = describe(gguf, picture, "--mmproj", MMPROJ)
    assert expected["logprobs"] == pytest.approx(describe(QWEN, picture)["logprobs"], abs=0.1)
    beside = gguf.with_name("mmproj-Q8_0.gguf")
    stranger = MMPROJ.read_bytes()
    assert stranger.count(b"Qwen3 Vl") == 1
    beside.write_bytes(stranger.replace(b"Qwen3 Vl", b"Stranger"))
    assert "name one with --mmproj" in run_lockstep("run", gguf, *picture, check=False).stderr
    beside.write_bytes(stranger.replace(b"Qwen3 Vl", QWEN.name.encode()))
    assert describe(gguf, picture)["logprobs"] == expected["logprobs"]


def test_a_named_mmproj_must_suit_the_model(picture, gguf):
    assert "it is for a Gemma 4 model" in error_message(
        "run", gguf, *picture, "--mmproj", MODELS / "mmproj-gemma4.gguf"
    )
    assert "not an mmproj file" in error_message("run", gguf, *picture, "--mmproj", gguf)


def test_the_hub_gives_a_folder_its_processor_and_a_gguf_its_best_mmproj(hub, picture, gguf):
    hub.files = {path.name: path.read_bytes() for path in QWEN.iterdir()}
    assert describe(f"hf:{REPOSITORY}", picture)["logprobs"] == describe(QWEN, picture)["logprobs"]
    shutil.rmtree(hub.cache)
    hub.files = {
        gguf.name: gguf.read_bytes(),
        "mmproj-F32.gguf": b"never read",
        "mmproj-BF16.gguf": MMPROJ.read_bytes(),
    }
    run_lockstep("run", f"hf:{REPOSITORY}", "Hello", "-n", 1, "--device", "cpu", "--no-images")
    assert not list(hub.cache.rglob("mmproj*"))
    run_lockstep("pull", f"hf:{REPOSITORY}")
    assert [path.name for path in hub.cache.rglob("mmproj*")] == ["mmproj-BF16.gguf"]
    expected = describe(gguf, picture, "--mmproj", MMPROJ)
    assert describe(f"hf:{REPOSITORY}", picture)["logprobs"] == expected["logprobs"]
