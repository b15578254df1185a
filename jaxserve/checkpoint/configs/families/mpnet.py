"""MPNet: BERT with no token types, and a learned bias on attention by distance."""

from dataclasses import replace

from jaxserve.checkpoint.configs.families import bert
from jaxserve.checkpoint.configs.fields import Config, refuse_others
from jaxserve.checkpoint.configs.records import Architecture, Bert

FIRST_POSITION, NUM_BUCKETS = 2, 32


def read(config: Config) -> Architecture:
    refuse_others(config, {"relative_attention_num_buckets": (NUM_BUCKETS,)})
    arch, encoder = bert.read(config), Bert("mpnet", 0, FIRST_POSITION, NUM_BUCKETS)
    return replace(arch, max_positions=arch.max_positions - FIRST_POSITION, bert=encoder)
