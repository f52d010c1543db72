"""Requests that between them reach most branches of a chat template."""


def tool(name, description, required, **properties):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(number, name, arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(number, name, content):
    return says("tool", content, name=name, tool_call_id=f"call0000{number}")


TOOLS = [
    tool(
        "weather",
        'The weather in a city, such as "Tromsø" <or> 北京 & more.\nIt\'s live.',
        ["city"],
        city={"type": "string", "description": "Its name"},
        unit={"type": "string", "description": "The scale", "enum": ["°C", "°F"], "default": "°C"},
        days={"type": "integer", "description": "How far ahead", "minimum": 0},
    ),
    tool(
        "edit",
        "Changes files.",
        ["changes"],
        changes={
            "type": "array",
            "description": "In order",
            "items": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
        },
        dry_run={"type": "boolean", "description": "Only check"},
        scale={"type": "number", "description": "A factor", "nullable": True},
    ),
]
UNION_TOOL = tool("find", "Finds.", [], limit={"type": ["integer", "null"]}, by={"anyOf": [{"type": "string"}]})

SYSTEM = says("system", "Be brief.\n")
QUESTION = says("user", '  What\'s 2 + 2?\r\nSay "щ🦊" {{ too }} \\ <b>\u00a0')
FOLLOW_UP = says("user", "And then?")
WEATHER = call(1, "weather", {"unit": "°C", "city": 'Tromsø "N"\n', "days": 2})
EDIT = call(2, "edit", {"changes": [{"path": "a\\b.c", "note": None}], "dry_run": True, "scale": 1e-7, "other": None})
ONE_CALL = [QUESTION, says("assistant", "", tool_calls=[WEATHER]), result(1, "weather", '{"sky": "clear"}')]
TWO_CALLS = [
    SYSTEM,
    QUESTION,
    says("assistant", "Looking.", reasoning_content="\nTwo things.\n", tool_calls=[WEATHER, EDIT]),
    result(1, "weather", "clear"),
    result(2, "edit", "done\n"),
]
INLINE_REASONING = [QUESTION, says("assistant", "<think>\nAdd.\n</think>\n\n4"), FOLLOW_UP]

REQUESTS = {
    "question": {"messages": [QUESTION]},
    "system": {"messages": [SYSTEM, QUESTION]},
    "turns": {"messages": [SYSTEM, QUESTION, says("assistant", " 4 ", reasoning_content="Add."), FOLLOW_UP]},
    "finished": {"messages": [QUESTION, says("assistant", "4", thinking="Add.")], "add_generation_prompt": False},
    "thinking on": {"messages": INLINE_REASONING, "enable_thinking": True, "thinking": True, "preserve_thinking": True},
    "thinking off": {"messages": INLINE_REASONING, "enable_thinking": False, "reasoning_effort": "low"},
    "parts": {"messages": [says("user", [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}])]},
    "late system": {"messages": [QUESTION, SYSTEM, FOLLOW_UP]},
    "documents": {"messages": [QUESTION], "documents": [{"title": "Sums", "text": "2 + 2 = 4"}]},
    "tools": {"messages": [SYSTEM, QUESTION], "tools": TOOLS},
    "union types": {"messages": [QUESTION], "tools": [UNION_TOOL]},
    "one call": {"messages": ONE_CALL, "tools": TOOLS},
    "after a call": {"messages": [*ONE_CALL, says("assistant", "Clear."), FOLLOW_UP], "tools": TOOLS},
    "two calls": {"messages": TWO_CALLS, "tools": TOOLS},
    "null content": {"messages": [QUESTION, says("assistant", None, tool_calls=[EDIT])], "tools": TOOLS},
    "arguments as text": {
        "messages": [QUESTION, says("assistant", "", tool_calls=[call(1, "weather", '{"city": "Oslo"}')])],
        "tools": TOOLS,
    },
}
