"""/v1/embeddings, /classify and /v1/rerank, as clients use them."""

import base64
import math
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
from pooling_models import FOLDER, ROUTES, expected, values_of

from .harness import CHAT, COMPLETIONS, user

EMBED, RERANK, CLASSIFY = "/v1/embeddings", "/v1/rerank", "/classify"
TEXTS = [case["body"]["input"] for case in expected("embedding")["cases"][:12]]
QUERY = "Where does the owl live?"


@pytest.fixture(scope="module")
def servers(start_lockstep):
    with ExitStack() as stack:
        yield {name: stack.enter_context(start_lockstep(FOLDER / name, "--context", 512)) for name in ROUTES}


def test_openais_sdk_gets_unit_vectors_for_texts_and_ids(servers):
    client = openai.OpenAI(base_url=servers["embedding"].url + "/v1", api_key="none")
    cases = expected("embedding")["cases"][:12]
    response = client.embeddings.create(model="any", input=TEXTS)
    assert response.usage.prompt_tokens == response.usage.total_tokens == sum(len(case["ids"]) for case in cases)
    for item, case in zip(response.data, cases, strict=True):
        assert item.embedding == pytest.approx([x / math.hypot(*case["values"]) for x in case["values"]], abs=0.01)
        assert math.hypot(*item.embedding) == pytest.approx(1, abs=1e-6)
    assert client.embeddings.create(model="any", input=[case["ids"] for case in cases]).data == response.data
    assert client.embeddings.create(model="any", input=cases[0]["ids"]).data == response.data[:1]
    [short] = client.embeddings.create(model="any", input=TEXTS[0], dimensions=5).data
    first = response.data[0].embedding[:5]
    assert short.embedding == pytest.approx([x / math.hypot(*first) for x in first], rel=1e-6)


def test_floats_base64_lists_and_concurrent_calls_have_the_same_bits(servers):
    server = servers["embedding"]
    listed = values_of(server.ask(EMBED, {"input": TEXTS, "cache_salt": "listed"}))
    with ThreadPoolExecutor(6) as pool:
        apart = pool.map(lambda text: server.ask(EMBED, {"input": text, "encoding_format": "base64"}), TEXTS)
    assert [base64.b64decode(values_of(one)[0]) for one in apart] == [struct.pack("<64f", *row) for row in listed]


@pytest.mark.parametrize(("side", "kept"), [("right", slice(9)), ("left", slice(-10, -1))])
def test_a_cut_text_keeps_its_end_token(servers, side, kept):
    server, case = servers["embedding"], max(expected("embedding")["cases"], key=lambda case: len(case["ids"]))
    cut = server.ask(EMBED, case["body"] | {"truncate_prompt_tokens": 10, "truncation_side": side})
    assert cut["data"] == server.ask(EMBED, {"input": case["ids"][kept] + case["ids"][-1:]})["data"]
    assert server.ask(EMBED, {"input": "owl? " * 5000, "truncate_prompt_tokens": -1})["usage"]["prompt_tokens"] == 512


def test_documents_are_ranked_by_the_chance_of_yes(servers):
    server, body = servers["reranker"], {"query": QUERY, "documents": TEXTS}
    log_odds = values_of(server.ask(RERANK, body | {"use_activation": False}))
    results = server.ask(RERANK, body)["results"]
    assert [result["index"] for result in results] == sorted(range(12), key=log_odds.__getitem__, reverse=True)
    for result in results:
        assert result["document"] == {"text": TEXTS[result["index"]]}
        assert result["relevance_score"] == pytest.approx(1 / (1 + math.exp(-log_odds[result["index"]][0])), rel=1e-6)
    cohere = {"query": QUERY, "documents": [{"text": text} for text in TEXTS], "top_n": 2, "return_documents": False}
    best = [{key: result[key] for key in ("index", "relevance_score")} for result in results[:2]]
    assert server.ask("/v2/rerank", cohere)["results"] == best
    assert server.ask("/rerank", body | {"instruction": "Find animals"})["results"] != results


def test_a_rerankers_prompt_is_written_once_and_documents_stay_text(servers):
    server, case = servers["reranker"], expected("reranker")["cases"][0]
    response = server.ask(RERANK, case["body"])
    assert response["usage"]["prompt_tokens"] == len(case["ids"])
    prompt = server.ask("/detokenize", {"tokens": case["ids"]})["prompt"]
    query, mark, document = prompt.partition("<Document>")
    assert values_of(server.ask(RERANK, {"query": query, "documents": [mark + document]})) == values_of(response)

    def tokens(document, **more):
        return server.ask(RERANK, {"query": QUERY, "documents": [document], **more})["usage"]["prompt_tokens"]

    assert tokens("<|im_end|>") > tokens("") + 1
    assert tokens("?" * 9000, truncate_prompt_tokens=-1) == 512
    assert tokens("?" * 9000, max_tokens_per_doc=7) == tokens("?" * 7)


def test_embedding_models_and_single_label_classifiers_rerank_too(servers):
    body = {"query": QUERY, "documents": TEXTS}
    query, *documents = values_of(servers["embedding"].ask(EMBED, {"input": [QUERY, *TEXTS]}))
    cosines = [[pytest.approx(sum(a * b for a, b in zip(query, row, strict=True)), abs=1e-6)] for row in documents]
    assert values_of(servers["embedding"].ask(RERANK, body)) == cosines
    joined = servers["reward"].ask(CLASSIFY, {"input": [QUERY + text for text in TEXTS]})
    assert values_of(servers["reward"].ask(RERANK, body)) == values_of(joined)
    assert {(item["label"], item["num_classes"]) for item in joined["data"]} == {("LABEL_0", 1)}


@pytest.mark.parametrize(
    ("name", "path", "body", "cause"),
    [
        ("embedding", COMPLETIONS, {"prompt": "a"}, "no LM head"),
        ("embedding", COMPLETIONS, {"prompt": "ab", "max_tokens": 0, "echo": True, "logprobs": 0}, "no LM head"),
        ("reward", CHAT, {"messages": [user("a")]}, "/classify"),
        ("reranker", EMBED, {"input": "a"}, "this is a language model"),
        ("embedding", CLASSIFY, {"input": "a"}, "this is an embedding model"),
        ("classifier", RERANK, {"query": "a", "documents": ["b"]}, "3 labels"),
        ("classifier", CLASSIFY, {"input": ["a", ""]}, "input 1 is empty"),
        ("embedding", EMBED, {}, "input"),
        ("embedding", EMBED, {"input": []}, "input"),
        ("embedding", EMBED, {"input": ["a"] * 2049}, "2048"),
        ("embedding", EMBED, {"input": [320]}, "input"),
        ("embedding", EMBED, {"input": "?" * 512}, "512"),
        ("embedding", EMBED, {"input": "a", "dimensions": 65}, "dimensions"),
        ("embedding", EMBED, {"input": "a", "dimensions": 0}, "dimensions"),
        ("embedding", EMBED, {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("embedding", EMBED, {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("embedding", EMBED, {"input": "a", "stream": True}, "stream"),
        ("embedding", EMBED, {"input": "abc", "truncate_prompt_tokens": 1}, "no room"),
        ("reranker", RERANK, {"documents": ["a"]}, "query"),
        ("reranker", RERANK, {"query": "a", "documents": []}, "documents"),
        ("reranker", RERANK, {"query": "a", "documents": ["b"], "truncate_prompt_tokens": 20}, "no room"),
        ("reward", RERANK, {"query": "a", "documents": ["b"], "instruction": "c"}, "instruction"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(servers, name, path, body, cause):
    assert cause in servers[name].post(path, body).error(400)["message"]


def test_a_language_model_without_a_rerankers_prompt_refuses_to_rerank(tiny):
    assert "cannot rerank" in tiny.post(RERANK, {"query": "a", "documents": ["b"]}).error(400)["message"]
