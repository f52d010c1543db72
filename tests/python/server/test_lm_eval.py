"""lm-evaluation-harness on local tasks, through the server and through transformers."""

import importlib.util
import json

import pytest

# pytest.importorskip would also skip if the package is there but broken.
if not importlib.util.find_spec("lm_eval"):
    pytest.skip("needs `pip install lm_eval[api,hf]`, which brings PyTorch", allow_module_level=True)
lm_eval = importlib.import_module("lm_eval")
tasks = importlib.import_module("lm_eval.tasks")

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Norway": "Oslo",
    "Mongolia": "Ulaanbaatar",
    "Iceland": "Reykjavík",
    "Bhutan": "Thimphu",
    "Eritrea": "Asmara",
    "Suriname": "Paramaribo",
    "Tuvalu": "Funafuti",
    "Burundi": "Gitega",
    "Palau": "Ngerulmud",
    "Canada": "Ottawa",
    "Australia": "Canberra",
    "Belize": "Belmopan",
}
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0, "metric": "acc"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{city}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6, "do_sample": False},
        "metric": "exact_match",
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "The capital of {{country}} is {{city}}.",
        "metric": "word_perplexity",
    },
}


def write_tasks(folder):
    cities = list(CAPITALS.values()) * 2
    rows = [{"country": name, "city": cities[i], "choices": cities[i : i + 4]} for i, name in enumerate(CAPITALS)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    for name, task in TASKS.items():
        config = {**shared, **task, "task": name, "doc_to_text": "The capital of {{country}} is"}
        config["metric_list"] = [{"metric": config.pop("metric")}]
        (folder / f"{name}.yaml").write_text(json.dumps(config))


def test_scores_match_transformers_and_do_not_depend_on_concurrency(real, real_model, tmp_path):
    write_tasks(tmp_path)
    manager = tasks.TaskManager(include_path=str(tmp_path), include_defaults=False)

    def evaluate(kind, **arguments):
        run = lm_eval.simple_evaluate(kind, arguments, list(TASKS), device="cpu", task_manager=manager)
        answers = {name: [sample["filtered_resps"] for sample in run["samples"][name]] for name in TASKS}
        return answers, [run["results"][name][task["metric"] + ",none"] for name, task in TASKS.items()]

    def through_server(**arguments):
        return evaluate("local-completions", base_url=real.url + "/v1/completions", max_length=1024, **arguments)

    local_tokenizer = {"model": str(real_model), "tokenizer_backend": "huggingface"}
    answers, scores = through_server(**local_tokenizer, num_concurrent=1)
    assert through_server(**local_tokenizer, num_concurrent=16) == (answers, scores)
    assert through_server(model="any", tokenizer_backend="remote", num_concurrent=16) == (answers, scores)

    expected, expected_scores = evaluate("hf", pretrained=str(real_model), dtype="float32")
    pairs = zip(sum(answers["choose"], []), sum(expected["choose"], []), strict=True)
    gap = max(abs(ours[0] - theirs[0]) for ours, theirs in pairs)
    print(f"\nserver {scores}, transformers {expected_scores}, largest log-likelihood difference {gap:.4f}")
    assert gap < 0.1
    assert answers["write"] == expected["write"]
    assert scores == pytest.approx(expected_scores, rel=0.005)
