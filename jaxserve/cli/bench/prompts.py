"""The benchmark's prompts. Speculation can only be measured on natural ones."""

import random
from typing import Any

TASKS = ("random", "chat", "edit", "json")

# With a space before it, each of these is one token in the common vocabularies.
WORDS = (
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work night point "
    "home water room mother area money story fact month lot right study book eye job word business "
    "issue side kind head house service friend father power hour game line end member law car city"
)
_QUESTIONS = (
    "Explain to a newcomer how to get started with {}.",
    "Write a short story about someone who discovers {}.",
    "What are the most common mistakes in {}, and how can I avoid them?",
    "Write an email that persuades a friend to try {} with me.",
    "Describe the history of {} and how it has changed.",
    "What are the benefits and the drawbacks of {}? Give details.",
    "Plan a weekend for a family that is interested in {}.",
)
_TOPICS = (
    "baking bread, sailing, chess, beekeeping, photography, running, gardening, astronomy, "
    "pottery, learning Spanish, investing, camping, jazz piano, woodworking, cycling, "
    "birdwatching, programming, rock climbing, knitting, fishing, yoga, painting, public speaking"
)
_NAMES = ("Maria", "Jonas", "Priya", "Tomas", "Amina", "Felix", "Hanna", "Diego", "Yuki", "Oscar")
_TEXTS = (
    "{name} opened the bakery at five every morning, long before the first bus came down the "
    "hill. The ovens took an hour to warm, so there was time to weigh the flour and read the "
    "orders. By seven the windows had misted over and a short queue stood on the pavement. Most "
    "customers wanted the same thing each day, and few of them needed to say what it was. On "
    "Fridays the school ordered two hundred rolls, which had to be delivered by bicycle before "
    "the bell rang. Whatever was left at closing time went to the shelter beside the station.",
    "Dear {name}, thank you for your letter of last week about the repairs to the roof. The "
    "builder visited on Monday and found that three beams will have to be replaced. He expects "
    "the work to take about ten days, provided that the weather stays dry. During that time the "
    "top floor will be closed, and we ask you to move any valuable items downstairs. The cost "
    "will be shared among all the owners in the usual way. Please let us know by the end of the "
    "month whether these arrangements suit you, and do not hesitate to call if anything is "
    "unclear.",
    "The survey team, led by {name}, spent six weeks counting birds along the northern coast. "
    "They walked the same twelve routes that were used in the previous study, starting each one "
    "at dawn. Numbers of gulls and terns were roughly unchanged, but ducks had fallen by almost a "
    "third. The report suggests that warmer winters may be keeping them further north. It also "
    "warns that a single season is too short to show a trend. A second count is planned for next "
    "spring, when volunteers from the local college will help to cover the islands.",
)


_SENTENCES = {"type": "array", "items": {"type": "string", "maxLength": 120}, "minItems": 12}
_SCHEMA = {
    "type": "object",
    "properties": {"title": {"type": "string", "maxLength": 60}, "sentences": _SENTENCES},
    "required": ["title", "sentences"],
    "additionalProperties": False,
}


def task_request(task: str, number: int, input_len: int) -> tuple[str, dict[str, Any]]:
    """The route and the fields of a task's request of that number."""
    if task == "random":  # fresh every time, so that no prefix cache can help
        prompt = " ".join(random.choices(WORDS.split(), k=input_len))
        return "/v1/completions", {"prompt": prompt, "ignore_eos": True}
    # These end at EOS: what a model says past it repeats itself, which would flatter a drafter.
    if task in ("chat", "json"):
        topics = _TOPICS.split(", ")
        content = _QUESTIONS[number % len(_QUESTIONS)].format(topics[number % len(topics)])
    else:
        old, new = (_NAMES[(number + step) % len(_NAMES)] for step in (0, 3))
        text = _TEXTS[number % len(_TEXTS)].format(name=old)
        content = f"{text}\n\nCopy the text above word for word, but change {old} to {new}."
    fields: dict[str, Any] = {"messages": [{"role": "user", "content": content}]}
    if task == "json":  # the chat prompts, under a schema that is mostly free text
        named = {"name": "answer", "schema": _SCHEMA}
        fields["response_format"] = {"type": "json_schema", "json_schema": named}
    return "/v1/chat/completions", fields
