"""No grammar ends the process, and one that is slow or fails costs only its own request."""

import contextlib
import hashlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
from llguidance import gbnf_to_lark

from jaxserve.core.engine import structured_output
from jaxserve.errors import RequestError
from jaxserve.frontend.protocols import executors
from jaxserve.text.cancellation import wait_for
from jaxserve.text.grammar import checker, forcing, matcher
from jaxserve.text.grammar.compiler import GrammarCompiler, as_lark
from jaxserve.text.grammar.forcing import Spelling
from jaxserve.text.grammar.lark_writer import from_lark_or_gbnf
from jaxserve.text.grammar.matcher import Chain, GrammarMatcher
from tests.helpers import awkward, greedy_jobs
from tests.helpers.awkward import CHAT, COMPLETIONS
from tests.helpers.serving import COUNT, Served, chat_body, generate, metric, wait_until
from tests.helpers.speculating import SMALL_POOL, served

AMBIGUOUS = 'start: s "!"\ns: s s | "a"'


def constrained(constraint, **fields):
    return {"prompt": "a", "temperature": 0, "structured_outputs": constraint} | fields


def counts_undisturbed(server):
    return generate(server.engine, COUNT["prompt_ids"]).token_ids == COUNT["output_ids"]


def sandbox_jobs(server):
    return psutil.Process(server.engine.text.grammars._sandbox._server[0].pid).children()


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": awkward.chain_of_refs(20_000)},
        {"json": awkward.chain_of_arrays(15_000)},
        {"grammar": awkward.chain_of_rules(30_000)},
        {"grammar": awkward.chain_of_terminals(30_000)},
        {"grammar": awkward.chain_in_gbnf(20_000)},
        {"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000},
        {"regex": awkward.nested_groups(50_000)},
    ],
    ids=["refs", "arrays", "rules", "terminals", "gbnf", "groups", "regex"],
)
def test_depth_in_any_form_gets_an_answer_or_a_400_that_says_so(tiny, constraint):
    status, text = tiny.send(COMPLETIONS, constrained(constraint))
    assert status == 200 or (status, "nest" in text or "deep" in text) == (400, True), text
    assert counts_undisturbed(tiny)


def test_depth_in_a_tool_is_refused_as_well(tiny):
    (tool,) = awkward.functions(1, {"properties": {"a": {"$ref": "#/$defs/d0"}}})
    tool["function"]["parameters"]["$defs"] = awkward.chain_of_refs(20_000)["$defs"]
    tool["function"]["strict"] = True
    status, text = tiny.send(CHAT, chat_body("a", tools=[tool]))
    assert (status, "nested too deeply" in text) == (400, True)


def test_a_chain_that_people_could_write_works(tiny):
    text = tiny.json(COMPLETIONS, constrained({"json": awkward.chain_of_refs(300)}))
    assert text["choices"][0]["text"] in ("true", "false")


@pytest.mark.parametrize("count", [499, 5000])
def test_an_object_of_many_optional_properties_works(tiny, count):
    constraint = {"json": awkward.optional_properties(count), "disable_any_whitespace": True}
    body = constrained(constraint, max_tokens=30, min_tokens=30)
    reply = tiny.json(COMPLETIONS, body | {"logit_bias": {92: -100}})  # no closing brace
    assert reply["choices"][0]["text"].count('"p') > 1


def test_gbnf_is_converted_in_one_pass_over_its_rules():
    asked, node = [], gbnf_to_lark.RuleRefNode

    def is_terminal(self, is_terminal=node.is_terminal):
        asked.append(self)
        return is_terminal(self)

    with mock.patch.object(node, "is_terminal", is_terminal):
        assert "R299" in as_lark(awkward.chain_in_gbnf(300))
    assert len(asked) < 5 * 300


def test_small_requests_pass_slow_compiles_and_those_stop_when_their_clients_leave(tiny):
    slow = [{"regex": awkward.slow_regex(9000 + number)} for number in range(6)]
    with contextlib.ExitStack() as clients:
        for constraint in slow:
            clients.callback(tiny.open(COMPLETIONS, constrained(constraint)).close)
        wait_until(lambda: not tiny.engine.text.grammars._slow._value)
        assert tiny.complete("a", structured_outputs={"regex": "quick"})["choices"][0]["text"]
        assert tiny.complete("a", max_tokens=1)["choices"]
        assert tiny.server.backpressure.num_choices >= 6
    wait_until(lambda: not sandbox_jobs(tiny), seconds=5)


def test_a_compile_is_stopped_at_its_limit(tiny):
    with mock.patch.multiple(checker, QUICK_SECONDS=0.05, COMPILE_SECONDS=0.1):
        status, text = tiny.send(COMPLETIONS, constrained({"regex": awkward.slow_regex(8999)}))
    assert (status, "limit of 0.1 s to compile" in text) == (400, True)
    wait_until(lambda: not sandbox_jobs(tiny), seconds=5)


@pytest.mark.parametrize(
    ("job", "seconds", "limit"),
    [(greedy_jobs.take_all_memory, 10, "1024 MiB"), (greedy_jobs.take_a_second, 0.05, "0.05 s")],
    ids=["memory", "time"],
)
def test_a_compile_that_would_end_well_past_a_limit_is_refused(tiny, job, seconds, limit):
    with (
        mock.patch.multiple(checker, QUICK_SECONDS=seconds, COMPILE_SECONDS=seconds),
        pytest.raises(RequestError, match=f"limit of {limit} to compile"),
    ):
        tiny.engine.text.grammars.written("grammar", job)


def test_a_compile_holds_no_thread_that_small_requests_need(tiny):
    def run(*args, run=tiny.engine.text.grammars._run):
        is_stuck.set()
        may_go.wait(60)
        return run(*args)

    is_stuck, may_go = threading.Event(), threading.Event()
    with Served(tiny.engine) as server, contextlib.ExitStack() as stack:
        server.engine = None  # so that it is not closed
        server._loop.set_default_executor(stack.enter_context(ThreadPoolExecutor(1)))
        stack.enter_context(mock.patch.object(tiny.engine.text.grammars, "_run", run))
        stack.callback(may_go.set)
        compiling = server.open(COMPLETIONS, constrained({"regex": "not yet compiled"}))
        assert is_stuck.wait(60)
        small = server.open(COMPLETIONS, {"prompt": "a", "max_tokens": 1})
        small.sock.settimeout(10)
        assert small.getresponse().status == 200
        may_go.set()
        assert compiling.getresponse().status == 200


def test_other_work_that_times_out_is_told_to_stop(tiny):
    def never_done():
        try:
            wait_for(threading.Event().wait)
        finally:
            has_stopped.set()

    has_stopped = threading.Event()
    with pytest.raises(ValueError, match=r"limit of 0\.05 s"):
        tiny._call(executors.prepared(never_done, 0.05))
    assert has_stopped.wait(5)


@contextlib.contextmanager
def masks_after(num_tokens, act):
    """`act` runs before each mask of a choice that has matched that many tokens."""

    def match(self, cursor, *args, match=GrammarMatcher._match):
        if len(cursor.state.answer_ids) == num_tokens:
            act()
        return match(self, cursor, *args)

    with mock.patch.object(GrammarMatcher, "_match", match):
        yield


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_a_row_whose_mask_is_late_sits_out_and_gets_the_same_reply(shared_tiny, draft):
    body = constrained({"regex": "[a-z ,0-9]{30}"}, temperature=1, seed=1, max_tokens=40, n=2)
    is_stuck, may_go = threading.Event(), threading.Event()
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(served(draft, 3, **SMALL_POOL)) if draft else shared_tiny
        wanted = shared_tiny.json(COMPLETIONS, body)["choices"]
        stack.enter_context(masks_after(5, lambda: (is_stuck.set(), may_go.wait(60))))
        stack.callback(may_go.set)
        late = server.open(COMPLETIONS, body)
        assert is_stuck.wait(60)
        assert counts_undisturbed(server)
        assert server.complete("a", structured_outputs={"regex": "x"})["choices"][0]["text"] == "x"
        assert metric(server.engine, "num_requests_waiting") == 2
        may_go.set()
        assert json.load(late.getresponse())["choices"] == wanted


def test_a_row_whose_masks_are_slow_gets_fewer_steps_than_its_neighbour(tiny):
    def work():
        end = time.thread_time() + 0.03
        while time.thread_time() < end:
            hashlib.sha256(bytes(2**16))  # which lets go of the GIL

    def match(self, *args, match=GrammarMatcher._match):
        work()
        return match(self, *args)

    body = constrained({"regex": "a+"}, max_tokens=400, min_tokens=400, stream=True)
    slots = tiny.engine.core.engine.scheduler.slots
    with (
        mock.patch.object(GrammarMatcher, "_match", match),
        contextlib.closing(tiny.open(COMPLETIONS, body)),
    ):
        wait_until(lambda: slots.sequences)
        before = metric(tiny.engine, "generation_tokens_total")
        generate(tiny.engine, [7], max_tokens=300, ignore_eos=True)
        assert metric(tiny.engine, "generation_tokens_total") - before < 300 + 200


def test_a_row_whose_masks_are_slow_gets_no_drafts():
    def count_walks():
        with mock.patch.object(
            GrammarMatcher, "_walk", autospec=True, side_effect=GrammarMatcher._walk
        ) as walk:
            server.json(COMPLETIONS, constrained({"regex": "(1, 2, 3, ){6}"}, max_tokens=90))
        return walk.call_count

    with served("ngram", 3, **SMALL_POOL) as server:
        with mock.patch.object(structured_output, "SLOW_DEBT", float("inf")):
            assert count_walks()
        with mock.patch.object(structured_output, "SLOW_DEBT", -1):
            assert not count_walks()


def test_an_ambiguous_grammar_fails_past_its_budget(tiny):
    body = constrained({"grammar": AMBIGUOUS}, max_tokens=500, logit_bias={64: 100})
    with mock.patch.multiple(matcher, BUDGET_SECONDS=0.01, TOKEN_SECONDS=0):
        status, text = tiny.send(COMPLETIONS, body)
    assert (status, "limit of 0.01 s" in text, "ambiguous" in text) == (400, True, True)


class Panic(BaseException):
    """As one from Rust is."""


def test_a_panic_in_one_mask_fails_that_request_only(tiny):
    def panic():
        raise Panic

    with masks_after(3, panic), tiny.stepping() as gate:
        other = tiny.open(COMPLETIONS, {"prompt": COUNT["prompt_ids"], "temperature": 0})
        gate.step(1)
        failing = tiny.open(COMPLETIONS, constrained({"regex": "a{9}"}))
        gate.step_until(lambda: tiny.engine.core.engine.scheduler.slots.stop_checkers)
        gate.permits.release(10**6)
        assert failing.getresponse().status == 500
    assert COUNT["text"].startswith(json.load(other.getresponse())["choices"][0]["text"])


def test_a_draft_that_breaks_the_matcher_does_not_change_the_reply(shared_tiny):
    def walk(self, chain, masks, walk=GrammarMatcher._walk):
        walked.append(self)
        return walk(self, chain, masks) and len(walked) < 3

    body, walked = constrained({"regex": "(1, 2, 3, ){6}"}, max_tokens=90), []
    with (
        served("ngram", 3, **SMALL_POOL) as server,
        mock.patch.object(GrammarMatcher, "_walk", walk),
    ):
        got = server.json(COMPLETIONS, body)["choices"]
    assert (got, len(walked)) == (shared_tiny.json(COMPLETIONS, body)["choices"], 3)


PAIRS = {f"d{n}": {"prefixItems": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(16)}
PAIRS = {
    name: pair | {"type": "array", "minItems": 2, "items": False} for name, pair in PAIRS.items()
}


@pytest.mark.parametrize(
    "constraint",
    [
        {"grammar": awkward.doubling_rules(9)},
        {"grammar": awkward.doubling_rules(9).replace("/ r0", "/ <[544]> r0")},
        {"json": {"$ref": "#/$defs/d0", "$defs": PAIRS | {"d16": {"const": "a" * 50}}}}
        | {"disable_any_whitespace": True},
    ],
    ids=["lark", "token", "json"],
)
def test_a_grammar_that_forces_megabytes_is_refused_before_they_are_written(tiny, constraint):
    status, text = tiny.send(COMPLETIONS, constrained(constraint))
    assert (status, "no choice for over the limit of 32,768 bytes" in text) == (400, True)


def test_a_long_forced_text_is_scouted_once(tiny):
    body = constrained({"grammar": 'start: /[xy]/ "the fox"{60} /[xy]/'}, max_tokens=400)
    with mock.patch.object(
        Spelling, "only_token", autospec=True, side_effect=Spelling.only_token
    ) as asked:
        assert tiny.json(COMPLETIONS, body)["choices"][0]["text"][1:-1] == "the fox" * 60
    assert 420 < asked.call_count < 440


def test_a_long_forced_text_is_found_after_a_short_one(tiny):
    body = constrained({"grammar": 'start: /[xy]/ "fox" /[xy]/ "a"{200}'}, max_tokens=20)
    with mock.patch.object(forcing, "MAX_FORCED_BYTES", 100):
        status, text = tiny.send(COMPLETIONS, body)
    assert (status, "leaves no choice" in text) == (400, True)


@pytest.mark.parametrize("rule", ['"a"+', '("a" | <[544]>){200}'], ids=["end", "token"])
def test_a_special_token_counts_as_a_choice(tiny, rule):
    with mock.patch.object(forcing, "MAX_FORCED_BYTES", 100):
        assert tiny.json(COMPLETIONS, constrained({"grammar": f"start: {rule}"}, max_tokens=3))


def test_a_draft_is_not_followed_into_a_long_forced_text(tiny):
    grammars, tokenizer = tiny.engine.text.grammars, tiny.engine.tokenizer
    structure = grammars.structure(from_lark_or_gbnf("grammar", 'start: "x" "a"{200} | "y"'))
    grammar_matcher = GrammarMatcher(structure, GrammarCompiler(grammars.vocabulary))
    cursor = grammar_matcher.cursor()
    with mock.patch.object(forcing, "MAX_FORCED_BYTES", 100):
        for draft, is_usable in [("y", True), ("x", False)]:
            chain = Chain(cursor, tokenizer.encode(draft, add_special_tokens=False), [0, 1])
            assert grammar_matcher.add_drafts([chain], {0: cursor.mask}) == is_usable


def test_a_union_too_wide_for_the_parser_is_refused_before_any_token(tiny):
    options = [{"properties": {f"{n}_{k}": True for k in range(300)}} for n in range(30)]
    status, text = tiny.send(COMPLETIONS, constrained({"json": {"anyOf": options}}, stream=True))
    assert (status, "9,000 properties; the limit is 5,000" in text) == (400, True)
