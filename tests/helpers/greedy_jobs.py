"""Jobs that end well unless the sandbox stops them. It imports this module, so keep it light."""

import time

from jaxserve.request import Grammar
from jaxserve.text.grammar.sandbox import MEMORY_BYTES

GRAMMAR = Grammar("grammar", 'start: "a"')


def take_all_memory(compiler):
    bytes(MEMORY_BYTES)  # its pages are never touched
    return GRAMMAR


def take_a_second(compiler):
    while time.process_time() < 1:
        pass
    return GRAMMAR
