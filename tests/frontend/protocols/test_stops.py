"""Every way that a reply ends, over HTTP, streamed and not."""

import pytest

from tests.helpers.serving import COUNT, EOS, SECOND_EOS, VOCAB_SIZE

IDS = COUNT["output_ids"]
TEXT = COUNT["text"].removesuffix("<|im_end|>")


def both_ways(served, **fields):
    """-> text, ids, finish_reason and stop_reason, which a stream must agree on."""
    body = {"prompt": COUNT["prompt_ids"], "temperature": 0, "max_tokens": 100, "logprobs": 0}
    body |= {"return_token_ids": True} | fields
    whole = served.json("/v1/completions", body)
    choice = whole["choices"][0]
    ids = choice["token_ids"]
    assert whole["usage"]["completion_tokens"] == len(choice["logprobs"]["tokens"]) == len(ids)

    options = {"stream_options": {"include_usage": True}}
    *frames, last = served.frames("/v1/completions", body | options)
    deltas = [frame["choices"][0] for frame in frames]
    assert "".join(delta["text"] for delta in deltas) == choice["text"]
    assert [token_id for delta in deltas for token_id in delta["token_ids"]] == ids
    assert last["usage"]["completion_tokens"] == len(ids)
    endings = [(delta["finish_reason"], delta["stop_reason"]) for delta in deltas]
    assert endings.pop() == (choice["finish_reason"], choice["stop_reason"])
    assert set(endings) <= {(None, None)}
    return choice["text"], ids, choice["finish_reason"], choice["stop_reason"]


@pytest.mark.parametrize("listed", [[], [EOS]])
def test_the_primary_eos_has_no_stop_reason_even_when_listed(tiny, listed):
    assert both_ways(tiny, stop_token_ids=listed) == (TEXT, IDS, "stop", None)


def test_a_secondary_eos_is_reported_by_id(tiny):
    assert both_ways(tiny, logit_bias={SECOND_EOS: 100}) == ("", [SECOND_EOS], "stop", SECOND_EOS)


@pytest.mark.parametrize("eos", [EOS, SECOND_EOS])
def test_ignore_eos_disables_eos_but_never_an_explicit_stop(tiny, eos):
    forced = {"logit_bias": {eos: 100}, "ignore_eos": True, "max_tokens": 3}
    assert both_ways(tiny, **forced) == ("", [eos] * 3, "length", None)
    assert both_ways(tiny, **forced, stop_token_ids=[eos]) == ("", [eos], "stop", eos)


def test_a_trigger_keeps_its_id_and_loses_its_text(tiny):
    fields = {"stop_token_ids": [IDS[4]]}
    assert both_ways(tiny, **fields) == ("<think>\nI count", IDS[:5], "stop", IDS[4])
    assert both_ways(tiny, **fields, include_stop_str_in_output=True)[0] == "<think>\nI count 3"


def test_a_stop_on_the_last_allowed_token_is_a_stop(tiny):
    assert both_ways(tiny, max_tokens=len(IDS)) == (TEXT, IDS, "stop", None)
    assert both_ways(tiny, max_tokens=len(IDS) - 1) == (TEXT, IDS[:-1], "length", None)


def test_the_whole_vocabulary_can_be_the_stop_set(tiny):
    everything = list(reversed(range(VOCAB_SIZE)))
    assert both_ways(tiny, stop_token_ids=everything) == ("", IDS[:1], "stop", IDS[0])


@pytest.mark.parametrize("stop", ["oun", "5, 6", ", 1", "\n</think>\n", "<", "hed 29."])
@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_cuts_at_the_character(tiny, stop, include):
    text, ids, *ending = both_ways(tiny, stop=stop, include_stop_str_in_output=include)
    assert text == TEXT[: TEXT.index(stop)] + stop * include
    assert ending == ["stop", stop]
    decode = tiny.engine.text.tokenizer.decode
    assert stop in decode(ids)
    assert stop not in decode(ids[:-1])


def test_held_text_is_released_when_the_match_fails_or_the_reply_ends(tiny):
    assert both_ways(tiny, stop=["5, x"])[0] == TEXT
    ending = ("<think>\nI count 3, 4, 5,", IDS[:10], "length", None)
    assert both_ways(tiny, stop=["5, x"], max_tokens=10) == ending


def test_the_stop_string_that_ends_first_wins(tiny):
    assert both_ways(tiny, stop=["I count", "ou"])[::3] == ("<think>\nI c", "ou")


def test_min_tokens_defers_every_kind_of_stop(tiny):
    ids = both_ways(tiny, logit_bias={EOS: 100}, min_tokens=4)[1]
    assert ids == [*IDS[:4], EOS]
    assert both_ways(tiny, stop_token_ids=[IDS[2]], min_tokens=2)[1] == IDS[:3]
    assert both_ways(tiny, stop_token_ids=[IDS[2]], min_tokens=3)[1][2] != IDS[2]
    assert both_ways(tiny, stop=[","], min_tokens=6)[0] == "<think>\nI count 3, 4"


def test_a_reply_may_fill_the_window(tiny):
    prompt = [7] * (tiny.engine.limits.max_model_len - 3)
    _, ids, finish, _ = both_ways(tiny, prompt=prompt, max_tokens=None, ignore_eos=True)
    assert (len(ids), finish) == (3, "length")


def test_a_character_cut_short_still_counts_its_tokens(tiny):
    lead_byte = tiny.json("/tokenize", {"prompt": "🦩"})["tokens"][0]
    text, ids, *_ = both_ways(tiny, logit_bias={lead_byte: 100}, max_tokens=3)
    assert (text, ids) == ("\ufffd" * 3, [lead_byte] * 3)


def test_characters_of_several_tokens_stream_whole_at_every_budget(tiny):
    fields = {"structured_outputs": {"choice": ["🦩🪼𠮷"]}, "prompt": "a"}
    for budget in range(1, 13):
        text, ids, *_ = both_ways(tiny, max_tokens=budget, **fields)
        assert (len(ids), text) == (budget, "🦩🪼𠮷".encode()[:budget].decode(errors="replace"))
