"""The tiny embedding, reranking and classifying models, and what transformers made of their inputs."""

import json
import shutil

from conftest import ROOT

FOLDER = ROOT / "tests" / "fixtures" / "pooling"
ROUTES = {"embedding": "/v1/embeddings", "reranker": "/v1/rerank", "reward": "/classify", "classifier": "/classify"}


def expected(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def values_of(response):
    """Each input's values, in the inputs' order."""
    items = sorted(response.get("data") or response["results"], key=lambda item: item["index"])
    return [item.get("embedding") or item.get("probs") or [item["relevance_score"]] for item in items]


def edited(name, tmp_path, files):
    """A copy in which each JSON file of `files` is written, merged with what it held, or for None removed."""
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    for file, content in files.items():
        path = folder / file
        path.parent.mkdir(exist_ok=True)
        if content is None:
            path.unlink()
        elif isinstance(content, dict) and path.exists():
            path.write_text(json.dumps(json.loads(path.read_text()) | content))
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return folder
