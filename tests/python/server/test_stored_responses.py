import openai
import pytest

from .harness import RESPONSES, user
from .replies import tool, xml_call

THOUGHT = "Hm.\n</think>\n\n"


def is_stored(server, response, headers=None):
    return server.get(f"{RESPONSES}/{response['id']}", headers).status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_chain_reads_like_its_whole_history(server, stream):
    def turn(reply, **body):
        answer = server.say(RESPONSES, THOUGHT + reply, tools=tools, stream=stream, **body)
        return answer[-1]["response"] if stream else answer

    tools = [tool(RESPONSES, "look")]
    first = turn("Hi.", input="Hello", instructions="Only this once.")
    second = turn(xml_call("look"), input=[user("Look")], previous_response_id=first["id"])
    result = {"type": "function_call_output", "call_id": second["output"][-1]["call_id"], "output": "A fox."}
    whole = [user("Hello"), *first["output"], user("Look"), *second["output"], result]
    expected = server.prompt(RESPONSES, input=whole, tools=tools)
    assert server.prompt(RESPONSES, input=[result], previous_response_id=second["id"], tools=tools) == expected
    references = [{"type": "item_reference", "id": item["id"]} if "id" in item else item for item in whole]
    assert server.prompt(RESPONSES, input=references, tools=tools) == expected
    assert (second["store"], second["previous_response_id"]) == (True, first["id"])
    assert server.get(f"{RESPONSES}/{second['id']}").json() == second


def test_openais_sdk_retrieves_counts_and_deletes(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        first = client.responses.create(model="m", input="Hello", extra_body={"seed": server.script(THOUGHT + "Hi.")})
        assert client.responses.retrieve(first.id) == first
        later = {"model": "m", "input": "Again", "previous_response_id": first.id}
        count = client.responses.input_tokens.count(**later).input_tokens
        second = client.responses.create(**later, max_output_tokens=1)
        assert count == second.usage.input_tokens > first.usage.input_tokens
        client.responses.delete(first.id)
        for call in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                call(first.id)
        with pytest.raises(openai.BadRequestError, match=first.id) as gone:
            client.responses.create(**{**later, "previous_response_id": second.id})
        assert gone.value.code == "previous_response_not_found"


def test_nothing_is_kept_if_the_client_or_the_operator_says_so(server, start_scripted):
    response = server.say(RESPONSES, "", store=False)
    assert not response["store"] and not is_stored(server, response)
    with start_scripted(stored_bytes=0) as forgetful:
        response = forgetful.say(RESPONSES, "")
        assert not response["store"] and not is_stored(forgetful, response)


def test_each_key_has_its_own_and_a_flood_evicts_only_its_own(start_scripted):
    alice, bob = ({"x-api-key": key} for key in ("alice", "bob"))
    with start_scripted(keys="alice\nbob", stored_bytes=20_000) as server:

        def ask(key, **body):
            return server.ask(RESPONSES, {"input": "x" * 1000, "max_output_tokens": 2, **body}, key)

        secret = ask(alice)
        assert not is_stored(server, secret, bob)
        assert server.request("DELETE", f"{RESPONSES}/{secret['id']}", None, bob).status == 404
        reference = {"type": "item_reference", "id": secret["output"][0]["id"]}
        for body in ({"input": "Tell", "previous_response_id": secret["id"]}, {"input": [user("Tell"), reference]}):
            server.post(RESPONSES, body, bob).error(400)

        start = ask(bob)
        flood = [ask(bob, previous_response_id=start["id"]) for _ in range(20)]
        assert [is_stored(server, one, bob) for one in (start, flood[0], flood[-1])] == [True, False, True]
        assert sum(is_stored(server, one, bob) for one in flood) < 10
        assert is_stored(server, secret, alice)
