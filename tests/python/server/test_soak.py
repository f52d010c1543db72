"""Mixed requests from many clients, some of whom leave or send rubbish. --soak-requests sets how many."""

import json
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from conftest import PROGRAM

from .harness import CHAT, COMPLETIONS, MESSAGES, RESPONSES, http_request, question
from .replies import ROUTES, length_limit, read_reply, tool

CLIENTS = 24


def make_request(index):
    choose = random.Random(index)
    path = ROUTES[index % len(ROUTES)]
    text = "A shared beginning. " * choose.randrange(8) + "".join(choose.choices("abc щ🦊", k=choose.randrange(1, 60)))
    body = {**question(path, text), **length_limit(path, choose.randrange(1, 24)), "seed": index}
    body |= {"temperature": choose.choice([0, 0.7, 1]), "top_k": choose.choice([0, 20]), "stream": index % 8 < 4}
    extras = [{}, {"presence_penalty": 1}, {"stop_sequences" if path == MESSAGES else "stop": list("aeiou")}]
    if path == COMPLETIONS:
        extras += [{"echo": True, "logprobs": 2}, {"logprobs": 0}, {"response_format": {"type": "json_object"}}]
    else:
        choice = {"type": "any"} if path == MESSAGES else "required"
        extras.append({"tools": [tool(path, "f", x={"type": "integer"})], "tool_choice": choice})
    if path == CHAT:
        extras += [{"logprobs": True}, {"n": 3, "stream": False, "logprobs": True}]
    return path, body | choose.choice(extras)


def outcome(server, path, body):
    """The reply's text and every logprob, without what names this one response."""
    answer = server.ask(path, body)
    if path in (MESSAGES, RESPONSES):
        return read_reply(path, answer)
    if not body["stream"]:
        return re.sub(r"call_\w+", "", json.dumps(answer["choices"]))
    scores = [chunk["choices"][0]["logprobs"] or {} for chunk in answer]
    logprobs = [entry for score in scores for entry in score.get("content", score.get("token_logprobs", []))]
    return read_reply(path, answer), logprobs


def soak(server, count):
    """Returns the server's resident memory after each quarter."""
    requests = [make_request(index) for index in range(96)]
    alone = [outcome(server, *request) for request in requests]

    def visit(number):
        choose = random.Random(number)
        index = choose.randrange(len(requests))
        path, body = requests[index]
        body = {**body, "cache_salt": str(choose.choice([0, number]))}
        kind = choose.choices(["whole", "leaves", "malformed"], [8, 1, 1])[0]
        if kind == "whole":
            assert outcome(server, path, body) == alone[index]
        elif kind == "leaves":
            data = http_request(path, {**body, **length_limit(path, 300), "stream": choose.random() < 0.7})
            cut = choose.choice([len(data), len(data), choose.randrange(len(data))])
            with server.connect(data[:cut]) as connection:
                if cut == len(data) and choose.random() < 0.5:
                    connection.recv(choose.randrange(1, 2000))
        else:
            data = json.dumps({**body, choose.choice(list(body)): choose.choice([[[]], "x", -1, 1e99, {}])}).encode()
            assert server.post(path, data[: choose.choice([None, choose.randrange(len(data))])]).status in (200, 400)
        return kind

    kinds, memory = Counter(), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for quarter in range(4):
            kinds.update(pool.map(visit, range(quarter, count, 4)))
            server.wait_until_idle()
            memory.append(round(server.memory_kib("VmRSS") / 1024, 1))
    statuses = Counter()
    for name, value in server.metrics().items():
        if name.startswith("requests_total"):
            statuses[int(name[-5:-2])] += int(value)
    print(f"\n{dict(kinds)}, statuses {dict(statuses)}, resident MiB {memory}")
    assert statuses.keys() == {200, 400, 499}
    return memory


def test_soak_on_the_cpu_back_end(start_tiny, pytestconfig):
    with start_tiny("--context", 1024, "--max-sequences", 16) as server:
        memory = soak(server, pytestconfig.getoption("soak_requests"))
    if pytestconfig.getoption("server_bin") == PROGRAM.parent:  # A sanitizer's own records keep growing.
        assert memory[-1] - memory[1] < 8


def test_soak_on_the_scripted_model(start_scripted, pytestconfig):
    with start_scripted(context=1024, sequences=16) as server:
        soak(server, pytestconfig.getoption("soak_requests"))
