"""Embeddings, rerankers and classifiers through `batch`: their accuracy, their bits and their files."""

import json
import math

import pytest
from conftest import TINY_MODELS, error_message, run_lockstep
from pooling_models import FOLDER, ROUTES, edited, expected, values_of

CPU = ["--device", "cpu", "--threads", 1]
RAW = {"use_activation": False}
POOLING = "1_Pooling/config.json"
SETTINGS = "config_sentence_transformers.json"
PAIR_TEMPLATE = (
    '{%- set task = messages | selectattr("role", "eq", "system") | map(attribute="content") | first | default("T") -%}'
    '{%- set query = messages | selectattr("role", "eq", "query") | map(attribute="content") | first -%}'
    '{%- set document = messages | selectattr("role", "eq", "document") | map(attribute="content") | first -%}'
    "<|im_start|>{{ task }}|{{ query }}|{{ document }}<|im_end|>"
)


def modules(*kinds):
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds[1:], 1))]
    return [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in zip(paths, kinds, strict=True)
    ]


@pytest.fixture
def ask(tmp_path_factory):
    def run(model, bodies, flags=CPU):
        folder = tmp_path_factory.mktemp("batch")
        (folder / "in.jsonl").write_text("".join(json.dumps(body) + "\n" for body in bodies))
        run_lockstep("batch", model, folder / "in.jsonl", "-o", folder / "out.jsonl", "--context", 512, *flags)
        return [json.loads(line)["response"]["body"] for line in (folder / "out.jsonl").read_text().splitlines()]

    return run


def raw_values(ask, name, flags, model=None):
    bodies = [case["body"] | RAW for case in expected(name)["cases"]]
    return [values_of(response)[0] for response in ask(model or FOLDER / name, bodies, flags)]


def error_from_transformers(name, values):
    exact = [value for case in expected(name)["cases"] for value in case["values"]]
    return math.dist([value for row in values for value in row], exact) / math.hypot(*exact)


@pytest.mark.parametrize("name", ROUTES)
def test_the_reference_back_end_matches_transformers(ask, name):
    error = error_from_transformers(name, raw_values(ask, name, ["--device", "reference"]))
    print(f"{name} on reference: error {error:.2e}")
    assert error < 1e-4


@pytest.mark.parametrize("name", ROUTES)
def test_values_are_as_close_as_bf16_and_have_the_same_bits_alone(ask, device, name):
    together = raw_values(ask, name, [*device, "--max-sequences", 48])
    error = error_from_transformers(name, together)
    print(f"{name} on {device[1]}: error {error:.2e}, transformers in BF16 {expected(name)['bf16_error']:.2e}")
    assert error < 1.25 * expected(name)["bf16_error"]
    assert raw_values(ask, name, [*device, "--max-sequences", 1, "--no-prefix-cache", "--step-rows", 37]) == together


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({}, lambda logits: [math.exp(x) / sum(map(math.exp, logits)) for x in logits]),
        ({"problem_type": "multi_label_classification"}, lambda logits: [1 / (1 + math.exp(-x)) for x in logits]),
        ({"problem_type": "regression"}, list),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity", "version": "5"}}, list),
    ],
)
def test_the_config_chooses_a_classifiers_activation(ask, tmp_path, settings, activation):
    raw, plain = ask(
        edited("classifier", tmp_path, {"config.json": settings}), [{"input": "owl"} | RAW, {"input": "owl"}]
    )
    [logits] = values_of(raw)
    assert values_of(plain) == [pytest.approx(activation(logits), rel=1e-6)]
    assert plain["data"][0]["label"] == ["calm", "tense", "sad"][logits.index(max(logits))]


def test_sentence_transformers_settings_are_obeyed_and_change_the_fingerprint(ask, tmp_path):
    [whole] = ask(FOLDER / "embedding", [{"input": "Instruct: Find the story\nQuery:owl"} | RAW])
    files = {
        "modules.json": modules("Transformer", "Pooling"),
        SETTINGS: {"default_prompt_name": "query", "truncate_dim": 8},
    }
    files[POOLING] = json.dumps({"embedding_dimension": 64, "pooling_mode": "lasttoken", "include_prompt": True})
    [own] = ask(edited("embedding", tmp_path, files), [{"input": "owl"}])
    assert values_of(own) == [values_of(whole)[0][:8]]
    assert own["system_fingerprint"] != whole["system_fingerprint"]


def test_a_base_model_and_a_gguf_file_embed_as_the_folder_does(ask, tmp_path):
    base = edited("embedding", tmp_path, {"modules.json": None, "config.json": {"architectures": ["Qwen3Model"]}})
    run_lockstep("quantize", FOLDER / "embedding", "--format", "bf16", "-o", tmp_path / "model.gguf")
    values = raw_values(ask, "embedding", CPU)
    assert raw_values(ask, "embedding", CPU, base) == values
    assert raw_values(ask, "embedding", CPU, tmp_path / "model.gguf") == values
    refusal = error_message("quantize", FOLDER / "reward", "--format", "q8_0", "-o", tmp_path / "no.gguf", exit_code=2)
    assert "GGUF cannot hold" in refusal


def test_a_rerankers_own_template_and_answers_are_used(ask, tmp_path):
    files = {
        "modules.json": modules("Transformer", "LogitScore"),
        "1_LogitScore/config.json": {"true_token_id": 40, "false_token_id": 50},
        SETTINGS: {"prompts": {"query": "Judge"}, "default_prompt_name": "query"},
        "chat_template.jinja": PAIR_TEMPLATE,
    }
    pair = {"query": "fox", "documents": ["owl"]} | RAW
    prompts = [f"<|im_start|>{task}|fox|owl<|im_end|>" for task in ("Judge", "Other")]
    forced = {"max_tokens": 1, "logprobs": 0, "temperature": 0}
    draws = [{"prompt": prompts, "logit_bias": {str(token): 100}} | forced for token in (40, 50)]
    default, other, *drawn = ask(edited("reranker", tmp_path, files), [pair, pair | {"instruction": "Other"}, *draws])
    yes, no = ([choice["logprobs"]["token_logprobs"][0] for choice in each["choices"]] for each in drawn)
    assert values_of(default) + values_of(other) == [
        [pytest.approx(a - b, abs=2e-6)] for a, b in zip(yes, no, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "files", "cause"),
    [
        ("embedding", {POOLING: {"pooling_mode_lasttoken": False}}, "pooling by 'mean'"),
        ("embedding", {POOLING: {"pooling_mode_cls_token": True}}, "cls_token and lasttoken"),
        ("embedding", {POOLING: {"pooling_mode": "weightedmean"}}, "weightedmean"),
        ("embedding", {POOLING: {"pooling_mode_latent": True}}, "pooling_mode_latent"),
        ("embedding", {POOLING: None}, POOLING),
        ("embedding", {"modules.json": modules("Transformer", "Pooling", "Dense")}, "Dense"),
        ("embedding", {"modules.json": modules("Transformer", "Normalize")}, "[Transformer, Normalize]"),
        ("embedding", {"modules.json": [{"path": "../x", "type": "sentence_transformers.Pooling"}]}, "cannot lie in"),
        ("embedding", {"modules.json": None}, "lm_head.weight"),
        ("embedding", {"sentence_bert_config.json": {"do_lower_case": True}}, "do_lower_case"),
        ("embedding", {"config.json": {"is_causal": False}}, "is_causal"),
        ("reward", {"config.json": {"id2label": {"0": "a", "1": "b"}}}, "score.weight"),
        ("reward", {"config.json": {"id2label": {"1": "a"}}}, "id2label"),
        (
            "reward",
            {"config.json": {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}},
            "score.weight",
        ),
        ("reward", {"config.json": {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}}, "Tanh"),
    ],
)
def test_pooling_that_is_not_done_is_refused_by_name(tmp_path, name, files, cause):
    assert cause in error_message("info", edited(name, tmp_path, files), "--device", "cpu")


@pytest.mark.parametrize("name", ["embedding", "reward"])
@pytest.mark.parametrize("command", [["run", "Hello"], ["score", "--ids", "1,2"]])
def test_a_model_with_no_lm_head_neither_generates_nor_scores(name, command):
    assert "no LM head" in error_message(command[0], FOLDER / name, *command[1:], *CPU, exit_code=2)


def test_pull_fetches_the_pooling_files(hub, ask):
    folder = FOLDER / "embedding"
    hub.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert ask("hf:owner/model", [{"input": "owl"}])[0]["data"] == ask(folder, [{"input": "owl"}])[0]["data"]


@pytest.mark.parametrize("name", ["qwen3", "mistral", "qwen3.5"])
def test_the_score_command_reads_a_text_once_for_all_its_choices(device, name):
    text, choices = "The otter found a brass key. " * 30, [" The fox.", " An owl in the barn.", " No.", " 42"]

    def score(text, *flags):
        arguments = ["score", TINY_MODELS / name, "-f", "-", "--json", "--context", 1024, *device, *flags]
        return json.loads(run_lockstep(*arguments, input=text).stdout)

    result = score(text, *(word for choice in choices for word in ("--choice", choice)))
    assert result["computed_tokens"] <= len(result["ids"]) + sum(len(choice["ids"]) + 2 for choice in result["choices"])
    alone = score(text + choices[1])
    assert alone["logprobs"] == result["logprobs"] + result["choices"][1]["logprobs"]
