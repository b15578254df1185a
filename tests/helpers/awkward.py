"""Seeded schemas, grammars, regexes and request shapes that are legal, or nearly, and awkward.

`size` bounds how long, wide or deep the awkward part is. Most draws are far below it.
"""

import json
import random

from tests.helpers.random_requests import random_chat

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES, DECISIONS = "/v1/responses", "/v1/messages", "/v1/systemone"
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
ADAPTERS = ["first", "second", "third"]
WORDS = ["", "a", "é", "日本", "🦊", "\0", "\n", "\ud800", '"', "\\", "a/b", "~0", "$ref", "type"]
WORDS += ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|im_end|>", "</parameter>\n"]
NUMBERS = [0, 1, -1, 2, 7, 0.1, 1e-9, 255, 2**31, 2**53, 2**63, 10**30, 1e308, -1e308]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
FORMATS = ["date", "date-time", "email", "uuid", "uri", "ipv6", "duration", "path", "int64"]
ATOMS = ["a", "é", ".", r"\w", r"\d", r"\s", "[^a]", r"\p{L}", "[a-z]", r"\b", "^", "$", "", r"\1"]


def chain_of_refs(length):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "boolean"}}}


def chain_of_arrays(length):
    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "boolean"}}}


def doubling_refs(length):
    """Each link doubles the time that it takes to compile."""
    refs = [{"$ref": f"#/$defs/d{n + 1}"} for n in range(length)]
    links = {
        f"d{n}": {"allOf": [ref, ref], "properties": {"a": ref, "b": ref}}
        for n, ref in enumerate(refs)
    }
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "object"}}}


def optional_properties(count):
    properties = {f"p{n}": {"type": "boolean"} for n in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def doubling_rules(depth):
    """After its first byte, it leaves no choice for 5,000 bytes times 2 to that power."""
    rules = "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(depth))
    return f"start: /[xy]/ r0\n{rules}r{depth}: /a{{5000}}/"


def chain_of_rules(length):
    rules = [f'r{n}: "a" r{n + 1} | "b"' for n in range(length)]
    return "\n".join(["start: r0", *rules, f'r{length}: "b"'])


def chain_of_terminals(length):
    rules = [f'T{n}: "a" T{n + 1} | "b"' for n in range(length)]
    return "\n".join(["start: T0", *rules, f'T{length}: "b"'])


def chain_in_gbnf(length):
    rules = [f'r{n} ::= "a" r{n + 1} | "b"' for n in range(length)]
    return "\n".join(["root ::= r0", *rules, f'r{length} ::= "b"'])


def nested_groups(depth):
    return "(a" * depth + ")?" * depth


def slow_regex(length):
    """Folding the case of all of Unicode takes some milliseconds each time."""
    return r"(?i:[\x00-\x{10FFFF}])" * length


def functions(count, parameters):
    return [
        {"type": "function", "function": {"name": f"f{n}", "parameters": parameters}}
        for n in range(count)
    ]


class Awkward:
    def __init__(self, seed, size):
        self.rng, self._seed, self._size = random.Random(f"awkward {seed}"), seed, size

    def count(self, most=None):
        """Its logarithm leans to the small side."""
        return round(min(most or self._size, self._size) ** self.rng.random() ** 3)

    def text(self):
        return "".join(self.rng.choices(WORDS, k=self.rng.randint(0, 3))) * self.count(500)

    def value(self, depth=2):
        kind = self.rng.randrange(5 if depth else 3)
        if kind < 3:
            return self.rng.choice([WORDS, NUMBERS, [None, True, False]][kind])
        values = [self.value(depth - 1) for _ in range(self.rng.randint(0, 3))]
        return values if kind == 3 else {self.rng.choice(WORDS): each for each in values}

    def regex(self, depth=3):
        rng = self.rng
        if not depth or rng.random() < 0.2:
            return rng.choice(ATOMS)
        one, other, count = self.regex(depth - 1), self.regex(depth - 1), self.count()
        return rng.choice(
            [
                *(f"{one}{other}", f"{one}|{other}", f"({one})*", f"({one})+?", f"({one})?"),
                *(f"({one}){{{count}}}", f"({one}){{0,{count}}}", f"(?={one}){other}"),
                *(f"(?i:{one})", f".*a.{{{min(count, 60)}}}", nested_groups(count), f"({one}"),
            ]
        )

    def schema(self, depth=3):
        rng = self.rng
        if rng.random() < 0.06:
            build = [chain_of_refs, chain_of_arrays, doubling_refs, optional_properties]
            return rng.choice(build)(self.count())

        def inner():
            return self.schema(depth - 1) if depth else rng.choice([{}, True, False])

        def several():
            return [inner() for _ in range(rng.randint(0, 3))]

        def named():
            return {rng.choice(WORDS): each for each in several()}

        makers = {
            "type": lambda: rng.choice([*TYPES, rng.sample(TYPES, 2)]),
            "$ref": lambda: rng.choice(["#", "#/$defs/a", "#/properties/a", "#/items", "b"]),
            "enum": lambda: [self.value() for _ in range(self.count(300))],
            "required": lambda: rng.sample(WORDS, 2),
            "pattern": self.regex,
            "format": lambda: rng.choice(FORMATS),
            "patternProperties": lambda: {self.regex(1): each for each in several()},
        }
        makers |= dict.fromkeys(["const", "default", "nullable", "uniqueItems"], self.value)
        makers |= dict.fromkeys(["items", "additionalProperties", "not", "propertyNames"], inner)
        makers |= dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], several)
        makers |= dict.fromkeys(["properties", "$defs"], named)
        makers |= dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], self.count)
        bounds = ["minimum", "maximum", "exclusiveMinimum", "multipleOf", "minProperties"]
        makers |= dict.fromkeys(bounds, lambda: rng.choice(NUMBERS))
        keywords = rng.sample([*makers, "type", "type", "properties"], rng.randint(0, 4))
        return {k: self.value() if rng.random() < 0.03 else makers[k]() for k in keywords}

    def grammar(self):
        rng = self.rng
        if rng.random() < 0.2:
            return rng.choice([chain_of_rules, chain_of_terminals, chain_in_gbnf])(self.count())
        is_lark = rng.random() < 0.6
        names = ["start" if is_lark else "root", "x", "y", "T" if is_lark else "z"]

        def item():
            terminals = (
                [f"/{self.regex(1)}/", "<[544]>", "%json {}"] if is_lark else ["[a-c]", "[^a]"]
            )
            atom = rng.choice([*names, *names, '"a"', '"ab"', '""', *terminals])
            return atom + rng.choice(["", "", "", "*", "+", "?", f"{{0,{self.count()}}}"])

        def options():
            lengths = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
            return " | ".join([*(" ".join(item() for _ in range(n)) for n in lengths), '"a"'])

        rules = {name: options() for name in names[:-1]} | {names[-1]: '"b"+'}
        return "\n".join(f"{k}{':' if is_lark else ' ::='} {v}" for k, v in rules.items())

    def tools(self):
        tools = [functions(n + 1, self.schema())[n] for n in range(self.rng.randint(1, 3))]
        for tool in tools:
            tool["function"]["strict"] = self.rng.random() < 0.4
        choice = self.rng.choice(["auto", "none", "required", "required", tools[0]])
        return {"tools": tools, "tool_choice": choice}

    def structure(self):
        def outputs(kind, make):
            return lambda: {"structured_outputs": {kind: make()}}

        def response_format():
            named = {"name": "s", "schema": self.schema(), "strict": self.rng.random() < 0.5}
            return {"response_format": {"type": "json_schema", "json_schema": named}}

        choices = outputs("choice", lambda: [self.text() for _ in range(self.count(100))])
        makers = [outputs("regex", self.regex), outputs("grammar", self.grammar), choices]
        return self.rng.choice([*makers, outputs("json", self.schema), response_format])()

    def message(self):
        rng = self.rng
        role = rng.choice(["system", "developer", "user", "user", "assistant", "tool"])
        parts = [{"type": "text", "text": self.text()} for _ in range(rng.randint(0, 3))]
        message = {"role": role, "content": rng.choice([self.text(), parts])}
        if role == "assistant" and rng.random() < 0.5:
            arguments = rng.choice([json.dumps(self.value()), self.text(), self.value()])
            function = {"name": self.text(), "arguments": arguments}
            message |= {"tool_calls": [{"function": function}], "reasoning_content": self.text()}
        return message

    def options(self):
        rng = self.rng
        makers = {
            "n": lambda: self.count(128),
            "stop": lambda: [self.text() for _ in range(self.count(64))],
            "stop_token_ids": lambda: rng.choices(range(577), k=self.count()),
            "logit_bias": lambda: {rng.randrange(576): rng.choice(NUMBERS) for _ in range(9)},
            "temperature": lambda: rng.choice([0, 1e-9, 1, 100]),
            "top_p": lambda: rng.choice([0, 1e-9, 0.5]),
            "top_k": lambda: rng.choice(NUMBERS),
            "min_tokens": lambda: rng.randint(0, 9),
            "prompt_logprobs": lambda: rng.choice([0, 20]),
            "repetition_penalty": lambda: rng.choice([0.01, 100]),
            "metadata": self.value,
        }
        makers |= dict.fromkeys(["ignore_eos", "stream", "return_token_ids"], lambda: True)
        chosen = {name: makers[name]() for name in rng.sample([*makers], rng.randint(0, 3))}
        return {"max_tokens": rng.randint(1, 24), "seed": self._seed} | chosen

    def request(self):
        """-> the route and the body of one in OpenAI's older dialects."""
        rng, kind = self.rng, self.rng.randrange(10)
        asking = {"messages": [{"role": "user", "content": "Add 1 and 2."}]}
        asking |= {"chat_template_kwargs": {"enable_thinking": rng.random() < 0.2}}
        if kind < 3:
            return COMPLETIONS, {"prompt": "a"} | self.structure() | self.options()
        if kind < 5:
            structure = self.structure() if rng.random() < 0.2 else {}
            return CHAT, asking | self.tools() | structure | self.options()
        if kind == 5:
            return CHAT, asking | self.structure() | self.options()
        if kind == 6:
            messages = [self.message() for _ in range(self.count(50))]
            return rng.choice([CHAT, CHAT, "/tokenize"]), {"messages": messages} | self.options()
        if kind == 7:
            ids = rng.choices(range(576), k=self.count())
            prompts = [rng.choice([self.text(), ids]) for _ in range(self.count(9))]
            scored = {"echo": rng.random() < 0.5, "logprobs": rng.choice([None, 0, 20])}
            return COMPLETIONS, {"prompt": prompts} | scored | self.options()
        body = random_chat(self._seed, may_compress=True) | self.options()
        return CHAT, body | ({rng.choice([*body]): self.value()} if kind == 8 else {})

    def request_for(self, server):
        """For one of the kinds in tests/helpers/servers.py. A few go to a route that it lacks."""
        rng = self.rng
        generating = [self.request] * 5 + [self.response, self.anthropic_message] * 2
        generating += [self.detokenizing, self.rendering]
        makers = {"embedder": [self.embedding], "decider": [self.decision]}
        makers |= dict.fromkeys(["generator", "adapters"], generating)
        makers |= {
            "scorer": [self.reranking, self.scoring],
            "judge": [self.reranking, self.scoring],
        }
        kind = rng.choice([*makers]) if rng.random() < 0.03 else server
        path, body = rng.choice(makers[kind])()
        if server == "adapters":
            body["model"] = rng.choice([*ADAPTERS, None])
        if rng.random() < 0.1:
            body[rng.choice([*body])] = self.value()
        return path, body

    def some(self, makers, most=3):
        return {k: makers[k]() for k in self.rng.sample([*makers], self.rng.randint(0, most))}

    def prose(self):
        """Unlike `text` it is mostly valid, and may be as long as the size."""
        rng = self.rng
        word = rng.choice([word for word in WORDS if word != "\ud800"]) + rng.choice(["", " "])
        return self.text() if rng.random() < 0.05 else word * self.count()

    def token_ids(self):
        return self.rng.choices(range(541), k=self.count()) + self.rng.choice([[], [540], [540]])

    def detokenizing(self):
        return "/detokenize", {"tokens": self.token_ids()}

    def response(self):
        rng = self.rng

        def item():
            parts = [{"type": "input_text", "text": self.prose()}] * rng.randint(0, 2)
            call = {"call_id": rng.choice("12"), "name": "f0", "arguments": self.text()}
            return rng.choice(
                [
                    {"role": rng.choice(["user", "developer"]), "content": parts},
                    {"role": rng.choice(["user", "assistant"]), "content": self.prose()},
                    {"type": "function_call"} | call,
                    {"type": "function_call_output", "call_id": "1", "output": self.prose()},
                    {"type": "reasoning", "summary": [], "encrypted_content": self.text()},
                ]
            )

        def tools():
            function = {"type": "function", "name": "f0", "parameters": self.schema()}
            custom = {"type": "custom", "name": "f1"}
            return [function, custom | {"format": {"syntax": "regex", "definition": self.regex()}}]

        makers = {
            "tools": tools,
            "tool_choice": lambda: rng.choice(["none", "required", {"type": "function"}]),
            "instructions": self.prose,
            "text": lambda: {"format": {"type": "json_schema", "schema": self.schema()}},
            "reasoning": lambda: {"effort": rng.choice(["none", "high"])},
            "stream": lambda: True,
        }
        body = {"input": [item() for _ in range(self.count(50))], "max_output_tokens": 16}
        return RESPONSES, body | self.some(makers)

    def anthropic_message(self):
        rng = self.rng

        def message(role):
            text = {"type": "text", "text": self.prose()}
            if role == "user":
                others = [{"type": "tool_result", "tool_use_id": "1", "content": [text]}]
                others.append({"type": "document", "source": {"type": "text", "data": self.text()}})
            else:
                others = [{"type": "tool_use", "id": "1", "name": "f0", "input": self.schema(1)}]
                others.append({"type": "thinking", "thinking": "a", "signature": self.text()})
            return {"role": role, "content": rng.choices([text, *others], k=rng.randint(1, 3))}

        makers = {
            "tools": lambda: [{"name": "f0", "input_schema": self.schema()}],
            "tool_choice": lambda: {"type": rng.choice(["auto", "any", "none", "tool"])},
            "system": self.prose,
            "stop_sequences": lambda: [self.text() for _ in range(self.count(64))],
            "thinking": lambda: {"type": "enabled", "budget_tokens": rng.choice(NUMBERS)},
            "output_config": lambda: {"format": {"type": "json_schema", "schema": self.schema()}},
        }
        roles = rng.choices(["user", "user", "assistant"], k=self.count(50))
        body = {"messages": [*map(message, roles)]} | self.some(makers)
        if rng.random() < 0.2:
            return f"{MESSAGES}/count_tokens", body
        return MESSAGES, body | {"max_tokens": rng.randint(1, 24), "stream": rng.random() < 0.3}

    def _retrieval_options(self):
        rng = self.rng
        return {
            "truncate_prompt_tokens": lambda: rng.choice([-1, -1, self.count(), *NUMBERS[:5]]),
            "truncate": lambda: rng.choice([True, False, "START"]),
            "use_activation": lambda: rng.random() < 0.5,
            "add_special_tokens": lambda: False,
            "cache_salt": self.text,
        }

    def embedding(self):
        makers = self._retrieval_options() | {"encoding_format": lambda: "base64"}
        makers["dimensions"] = lambda: self.rng.choice(NUMBERS)
        make = self.rng.choice([self.prose, self.prose, self.token_ids])
        return EMBEDDINGS, {"input": [make() for _ in range(self.count(200))]} | self.some(makers)

    def reranking(self):
        rng, makers = self.rng, self._retrieval_options() | {"instruction": self.prose}
        makers["chat_template_kwargs"] = lambda: {rng.choice(["instruction", "a"]): self.value()}
        limits = ["max_tokens_per_query", "max_tokens_per_doc", "top_n"]
        makers |= dict.fromkeys(limits, lambda: rng.choice([self.count(), rng.choice(NUMBERS)]))
        texts = [self.prose() for _ in range(self.count(50))]
        body = {"query": self.prose(), "documents": [rng.choice([t, {"text": t}]) for t in texts]}
        return rng.choice([RERANK, "/rerank", "/v2/rerank"]), body | self.some(makers)

    def scoring(self):
        body = self.reranking()[1]
        body["queries"] = self.rng.choice([body.pop("query"), body["documents"], ["a", "b"]])
        return self.rng.choice(["/score", "/v1/score"]), body

    def rendering(self):
        body = {"messages": [{"role": "user", "content": self.prose()}]}
        cut = {"truncate_prompt_tokens": lambda: self.rng.choice([self.count(), *NUMBERS])}
        return "/v1/chat/completions/render", body | self.some(cut, 1)

    def decision(self):
        rng = self.rng

        def question():
            criteria = {
                "noul": lambda: rng.choice([None, {"true": self.value()}]),
                "choice": lambda: {f"k{n}": self.value(0) for n in range(self.count(300))},
                "score": lambda: [f"{n}{self.prose()}" for n in range(rng.randint(1, 4))],
            }
            kind = rng.choice([*criteria])
            return {"type": kind, "instructions": self.prose(), "criteria": criteria[kind]()}

        questions = {f"q{n}": question() for n in range(self.count(20))}
        return DECISIONS, {"state": rng.choice([self.prose, self.value])(), "questions": questions}
