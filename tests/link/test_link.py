"""What passes between the two processes."""

import dataclasses
import pickle
import threading
from concurrent.futures import Future
from multiprocessing import Pipe
from types import SimpleNamespace
from unittest import mock

from jaxserve.link.channel import Channel
from jaxserve.link.remote import LARGE_NUMBERS, RemoteCore, read_bulk
from jaxserve.request import Request, SamplingParams


def test_the_reader_of_a_channel_never_waits_to_send():
    (answer := Future()).set_result(bytes(2**24))  # more than a socket holds
    near, far = Pipe()
    caller, callee = Channel(near, None), Channel(far, SimpleNamespace(call=lambda _: answer))
    asked = caller.call("ask")
    reader = threading.Thread(target=callee.read, daemon=True)
    reader.start()
    reader.join(10)
    assert not reader.is_alive()
    assert near.poll(10)
    assert caller.read()
    assert asked.result() == answer.result()


def test_an_abort_follows_its_large_request_on_the_slow_connection():
    channel, (near, far), heard = mock.Mock(), Pipe(), []
    core, request = RemoteCore(channel, near), Request([7], SamplingParams(), None, 1, (0, 0))
    for number, count in enumerate([1, LARGE_NUMBERS]):
        core.submit([(number, dataclasses.replace(request, prompt_ids=[7] * count))])
        core.abort([number])
    core._bulk_thread.submit(near.close)
    far_core = mock.Mock(submit=lambda batch: heard.append(batch[0][0]), abort=heard.append)
    read_bulk(far_core, mock.Mock(notify=lambda name, ids: getattr(core, name)(ids)), far)
    assert (heard, channel.notify.call_count) == ([1, [1]], 2)
    core.abort([1])  # it has arrived, so nothing is left to overtake
    assert channel.notify.call_args == mock.call("abort", [1])


def test_a_model_card_crosses_without_what_its_source_got_from_the_hub(tiny):
    card = tiny.engine.card
    source = dataclasses.replace(card.checkpoint.source)
    vars(source)["_hub_info"] = threading.Lock()  # a hub's error may hold what cannot be pickled
    card = dataclasses.replace(card, checkpoint=card.checkpoint._replace(source=source))
    assert pickle.loads(pickle.dumps(card)).checkpoint.source == source
