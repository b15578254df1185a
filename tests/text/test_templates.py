"""What a template would refuse or lose: reasoning efforts, and the parts of a tool's schema."""

import enum
import json

import pydantic
import pytest

from jaxserve.text.chat.chat_format import ChatFormat
from jaxserve.text.chat.prompt import Chat
from jaxserve.text.chat.reasoning import EFFORTS
from jaxserve.text.chat.template import ChatTemplate
from jaxserve.text.chat.tools.plain_schemas import Losses
from tests.helpers.awkward import Awkward
from tests.text.test_history import REFUSE, message
from tests.text.test_text import TOKENIZER


def prompt(source, tools=(), **variables):
    form = ChatFormat(ChatTemplate(source, {}), TOKENIZER, None)
    chat = Chat([message("user", "a")], tools, variables)
    return TOKENIZER.decode(form.encode(chat, None, trusts_special_tokens=False))


@pytest.mark.parametrize(
    ("check", "wanted"),
    [
        (
            REFUSE % "reasoning_effort not in ('low', 'medium', 'xhigh')",
            "low low low medium xhigh xhigh xhigh",
        ),
        (REFUSE % "reasoning_effort not in ('none', 'high')", "none high high high high high high"),
        (
            "{% if reasoning_effort not in ('low', 'high') %}"
            "{% set reasoning_effort = 'max' %}{% endif %}",
            "low low low high high max max",
        ),
        ("", " ".join(EFFORTS)),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(check, wanted):
    source = check + "{{ reasoning_effort }}"
    assert [prompt(source, reasoning_effort=effort) for effort in EFFORTS] == wanted.split()


# As Gemma 4's and gpt-oss's, it reads only some keywords.
TYPED = """{# <tool_call> #}{% macro show(s) -%}
{{ s.type }}{{ '?' if s.nullable }}{{ s.enum if s.enum and s.type == 'string' }}
{%- if s.description %}({{ s.description }}){% endif %}
{%- for name, inner in (s.properties or {}).items() %} {{ name }}:{{ show(inner) }};{% endfor %}
{%- endmacro %}{% for tool in tools or [] %}{{ show(tool.function.parameters) }}{% endfor %}"""


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Place(pydantic.BaseModel):
    street: str
    within: "Place | None" = None


class CoreRequest(pydantic.BaseModel):
    place: Place
    colour: Colour
    count: int | None = None
    stops: list[Place] = []
    either: Colour | Place


def tool(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def test_references_and_unions_reach_a_template_that_would_lose_them():
    shown = prompt(TYPED, [tool(CoreRequest.model_json_schema())])
    assert " place:object street:string; within:object?;;" in shown
    assert " colour:string['red', 'blue']; count:integer?;" in shown
    stops, either = shown.partition(" stops:")[2].split(" either:")
    assert ('"street"' in stops, '"street"' in either, '"blue"' in either) == (True,) * 3


def test_a_union_of_whole_sets_of_parameters_is_described():
    given = tool({"anyOf": [Place.model_json_schema()["$defs"]["Place"], {"required": ["b"]}]})
    assert '"street"' in Losses(True, True).mended(given)["function"]["description"]


def test_a_template_that_prints_json_gets_the_schema_as_it_came():
    given = [tool(CoreRequest.model_json_schema())]
    assert json.loads(prompt("{# <tool_call> #}{{ tools | tojson }}", given)) == given


def test_inlining_is_bounded():
    twice = {
        str(at): {"properties": {name: {"$ref": f"#/$defs/{at + 1}"} for name in "ab"}}
        for at in range(60)
    }
    given = tool({"$ref": "#/$defs/0", "$defs": twice})
    assert len(json.dumps(Losses(True, True).mended(given))) < 40 * len(json.dumps(given))


def test_awkward_schemas_are_inlined_without_an_error():
    for seed in range(300):
        given = tool(Awkward(seed, 8).schema())
        before = json.dumps(given)
        assert Losses(True, True).mended(given)["function"]["name"] == "f"
        assert json.dumps(given) == before
