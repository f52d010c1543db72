"""Draws JSON schemas of every keyword and draft, and judges values under them with the jsonschema package."""

import datetime
import enum
import json
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal

import jsonschema
import pydantic

DRAFTS = {
    4: "http://json-schema.org/draft-04/schema#",
    6: "http://json-schema.org/draft-06/schema#",
    7: "http://json-schema.org/draft-07/schema#",
    2019: "https://json-schema.org/draft/2019-09/schema",
    2020: "https://json-schema.org/draft/2020-12/schema",
}
NAMES = ["a", "b", "id", "name", "x1", "é", "a b", "type", "a:b", 'q"', "arguments"]
VALUES = ["", "a", "1", "null", " a\n", "é🦊", 'q"\\', "</think>", "[1]", 0, 1, -2.5, 1e22, True, None, [1], {"a": "b"}]
# ECMA-262 and Python agree on these, once $ is \Z.
PATTERNS = [
    "^[a-c]+$",
    "[0-9]",
    "^a",
    "b$",
    "^[0-9]{2,3}(-[a-z]{1,2})?$",
    r"^(ab|\n|é)*$",
    "^(?!a)[a-z]{1,3}$",
    r'["\\]',
]
FORMATS = ["date", "ipv4", "ipv6", "uuid", "email", "made-up"]
BOUNDS = [0, 1, -3, 7, 100, 0.5, -0.001, 1e-7, 2**31, 2**53 - 1]


class Generator:
    def __init__(self, random):
        self.random = random
        self.draft = random.choice(list(DRAFTS))
        self.definitions = {}
        self.home = "$defs" if self.draft >= 2019 else "definitions"
        # The package's formats are lenient, so they stand only where allowing more cannot make a value invalid.
        self.may_have_format = True

    def document(self, make):
        schema = {"$schema": DRAFTS[self.draft], **make(2)}
        return schema | {self.home: self.definitions} if self.definitions else schema

    def some(self, chance, since=4, **keywords):
        """Each keyword with this chance, if the draft has it. A value is made only when needed."""
        chosen = [name for name in keywords if self.draft >= since and self.random.random() < chance]
        return {name: keywords[name]() for name in chosen}

    def pick(self, *options):
        return lambda: self.random.choice(options)

    def names(self, most, least=0):
        return self.random.sample(NAMES, self.random.randint(least, most))

    def any(self, depth):
        leaves = [self.string, self.string, self.number, self.number, self.listed, self.simple]
        nested = [self.object, self.object, self.array, self.array, self.union, self.reference, self.condition]
        return self.random.choice(leaves + (nested if depth > 0 else []))(depth)

    def negatable(self, make, depth):
        before, self.may_have_format = self.may_have_format, False
        schema = make(depth)
        self.may_have_format = before
        return schema

    def simple(self, _):
        types = ["boolean", "null", ["string", "null"], ["integer", "string"], ["number", "boolean", "array"]]
        return {"type": self.random.choice(types)} if self.random.random() < 0.85 else {}

    def listed(self, _):
        if self.draft >= 6 and self.random.random() < 0.3:
            return {"const": self.random.choice(VALUES)}
        return {"enum": self.random.sample(VALUES, self.random.randint(1, 5))}

    def string(self, _):
        if self.may_have_format and self.random.random() < 0.15:
            return {"type": "string", "format": self.random.choice(FORMATS)}
        keywords = self.some(
            0.35, minLength=self.pick(1, 2), maxLength=self.pick(2, 5, 40), pattern=self.pick(*PATTERNS)
        )
        return self.some(0.9, type=lambda: "string") | keywords

    def number(self, _):
        low, high = sorted(self.random.sample(BOUNDS, 2))
        schema = {"type": self.random.choice(["number", "integer"])}
        schema |= self.some(0.2, multipleOf=self.pick(2, 3, 10, 0.5, 0.01))
        for name, bound in self.some(0.5, Minimum=lambda: low, Maximum=lambda: high).items():
            if self.random.random() < 0.7:
                schema[name.lower()] = bound
            else:
                schema |= (
                    {name.lower(): bound, "exclusive" + name: True} if self.draft == 4 else {"exclusive" + name: bound}
                )
        return schema

    def array(self, depth):
        def inner():
            return self.any(depth - 1)

        schema = {"type": "array"} | self.some(0.3, minItems=self.pick(1, 2), maxItems=self.pick(2, 3, 10))
        if self.random.random() < 0.3:
            first, rest = ("prefixItems", "items") if self.draft == 2020 else ("items", "additionalItems")
            schema |= {first: [inner(), inner()]} | self.some(0.6, **{rest: self.pick(False, {"type": "integer"})})
        else:
            schema |= self.some(0.85, items=inner)
        schema |= self.some(0.15, uniqueItems=lambda: True)
        schema |= self.some(0.1, 6, contains=lambda: self.negatable(self.any, 0))
        if "contains" in schema:
            return schema | self.some(0.3, 2019, minContains=self.pick(0, 2), maxContains=self.pick(2, 3))
        return schema | self.some(0.1, 2019, unevaluatedItems=lambda: False)

    def object(self, depth):
        def inner():
            return self.any(depth - 1)

        names = self.names(4)
        schema = {"type": "object", "properties": {name: inner() for name in names}}
        if required := [name for name in names if self.random.random() < 0.6]:
            schema["required"] = required
        schema |= self.some(0.6, additionalProperties=lambda: inner() if self.random.random() < 0.3 else False)
        schema |= self.some(
            0.08,
            patternProperties=lambda: {self.random.choice(["^x", "[0-9]$", "^k[a-c]$"]): inner()},
            minProperties=self.pick(1, 2),
            maxProperties=self.pick(2, 3),
        )
        schema |= self.some(0.08, 6, propertyNames=self.pick({"maxLength": 4}, {"pattern": "^[^0-9]"}))
        if len(names) > 1:
            needs, implies = {names[0]: [names[1]]}, {names[1]: {"required": [names[0]]}}
            if self.draft >= 2019:
                schema |= self.some(0.1, dependentRequired=lambda: needs, dependentSchemas=lambda: implies)
            else:
                schema |= self.some(0.2, dependencies=self.pick(needs, implies))
        return schema

    def union(self, depth):
        keyword = self.random.choice(["anyOf", "anyOf", "oneOf", "allOf"])
        make = self.random.choice([self.string, self.number] if keyword == "allOf" else [self.any, self.object])
        branches = [self.negatable(make, depth - 1) for _ in range(2)]
        return {keyword: branches} | (self.some(0.4, type=lambda: "object") if make == self.object else {})

    def reference(self, depth, make=None):
        name = f"T{len(self.definitions)}"
        link = {"$ref": f"#/{self.home}/{name}"}
        self.definitions[name] = {}
        if make is None and self.random.random() < 0.3:
            children = {"type": "array", "items": link, "maxItems": 2}
            self.definitions[name] = {"type": "object", "properties": {"v": self.any(0), "children": children}}
        else:
            self.definitions[name] = (make or self.any)(depth - 1)
        return link | self.some(0.2, 2019, maxLength=self.pick(3), maximum=self.pick(50), maxProperties=self.pick(3))

    def condition(self, depth):
        make = self.random.choice([self.string, self.number, self.object])
        test, first, second = (self.negatable(make, 0) for _ in range(3))
        if self.draft >= 7 and self.random.random() < 0.5:
            return {"if": test, "then": first} | self.some(0.6, **{"else": lambda: second})
        return make(depth - 1) | {"not": self.random.choice([test, self.listed(0)])}

    def tagged_union(self, depth):
        def branch(tag):
            properties = {"kind": {"enum": [tag]}, "v": self.negatable(self.any, depth - 1)}
            return {"properties": properties, "required": ["kind", "v"], "additionalProperties": False}

        return {"type": "object", "oneOf": [branch("one"), branch("two")]}

    def merged(self, depth):
        parts = [{"properties": {name: self.any(depth - 1)}, "required": [name]} for name in self.names(3, 1)]
        return {"type": "object", "allOf": parts} | self.some(0.5, 2019, unevaluatedProperties=lambda: False)

    def arguments(self, depth):
        roots = [self.object] * 4 + [self.tagged_union, self.merged, lambda _: self.reference(depth, self.object)]
        return self.random.choice(roots)(depth)

    def answer(self, depth):
        return self.random.choice([self.any, self.any, self.arguments])(depth)


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 2


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=0, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    lives: str
    pups: list["Dog"] = []


PYDANTIC_TYPES = [
    str | None,
    Size,
    set[int],
    tuple[int, str],
    dict[str, float],
    datetime.date,
    uuid.UUID,
    Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    Annotated[float, pydantic.Field(gt=0, lt=1)],
    Annotated[int, pydantic.Field(ge=0, le=2**64 - 1)],
    Annotated[list[bool], pydantic.Field(min_length=1, max_length=3)],
    Annotated[str, pydantic.Field(min_length=1, max_length=8)],
    pydantic.HttpUrl,
]
# The shapes that zod's converters and MCP servers write.
CLIENT_PROPERTIES = [
    {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
    {"type": "number", "exclusiveMinimum": 0, "default": 1},
    {"anyOf": [{"not": {}}, {"type": "string", "minLength": 1}]},
    {"anyOf": [{"type": "string", "const": "auto"}, {"type": "number"}]},
    {"type": ["string", "null"], "description": "A path."},
    {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
    {"type": "array", "items": [{"type": "number"}, {"type": "string"}], "minItems": 2, "maxItems": 2},
    {"type": "array", "items": {"type": "string", "enum": ["read", "write"]}, "uniqueItems": True},
    {"oneOf": [{"const": "a", "title": "A"}, {"const": "b", "title": "B"}]},
    {"type": "string", "format": "uuid", "pattern": "^[0-9a-f-]{36}$"},
]


def random_schema(random, for_tool):
    source = random.random()
    if source < 0.1:
        fields = {f"f{index}": (kind, ...) for index, kind in enumerate(random.sample(PYDANTIC_TYPES, 3))}
        return pydantic.create_model("Model", **fields).model_json_schema()
    if source < 0.2:
        properties = {f"p{index}": schema for index, schema in enumerate(random.sample(CLIENT_PROPERTIES, 3))}
        closed = {"required": ["p0", "p1"], "additionalProperties": False, "$schema": DRAFTS[7]}
        return {"type": "object", "properties": properties, **closed}
    generator = Generator(random)
    return generator.document(generator.arguments if for_tool else generator.answer)


class Written(float):
    """A number that remembers its digits."""

    def __init__(self, digits):
        self.digits = digits


def multiple_of(validator, divisor, value, _):
    """The package divides floats, and so finds 0.07 no multiple of 0.01."""
    digits = getattr(value, "digits", value)
    if validator.is_type(value, "number") and Fraction(Decimal(digits)) % Fraction(str(divisor)) != 0:
        yield jsonschema.ValidationError(f"{value} is not a multiple of {divisor}")


def faults(schema, text):
    """What is wrong with the JSON in `text`."""

    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    try:
        value = json.loads(text, parse_float=Written, parse_constant=refuse)
    except ValueError as error:
        return [str(error)]
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    # Without $schema, subschemas too are judged by the extended class.
    plain = {key: part for key, part in schema.items() if key != "$schema"}
    judge = jsonschema.validators.extend(draft, {"multipleOf": multiple_of})(
        json.loads(json.dumps(plain).replace('$"', r'\\Z"')), format_checker=jsonschema.FormatChecker(FORMATS[:-1])
    )
    return [error.message for error in judge.iter_errors(value)]
