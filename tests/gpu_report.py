"""What a Qwen3-4B step is made of on an H100, found with no card: `python -m tests.gpu_report`.

Every program that warm-up would compile is lowered, at full depth. Of each, the variants for the
fewest rows, for 64 and for the most are compiled. The last figure comes from the real engine,
running the tiny model on this machine.
"""

import argparse
import json
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

from tests import conftest  # noqa: F401  (its settings come before JAX)

# isort: split
import jax

from jaxserve.cli.bench.shapes import QWEN3_4B
from jaxserve.config import CHOICES
from jaxserve.core.runtime.compiling.compiler import Program
from tests.helpers.absent_cards import trace_engine
from tests.helpers.serving import COUNT, generate, running

_SORTS = re.compile(r"stablehlo\.sort|chlo\.top_k|mhlo\.topk|custom_call @\w*(?:TopK|Sort)")


def count_sorts(lowered):
    """Of any length, and in any branch."""
    return len(_SORTS.findall(lowered.as_text()))


def fresh_arguments(engine, name, prompt_ids=COUNT["prompt_ids"], **params):
    """The most arguments of a program that a decoding step finds at new addresses."""
    calls, kept, call = [], [], Program.__call__

    def address(leaf):
        return leaf.unsafe_buffer_pointer() if isinstance(leaf, jax.Array) else object()

    def watched(program, variant, *arrays):
        if program.name == name:
            kept.append(arrays)  # or a new upload could be given the address of the last one
            calls.append([address(leaf) for leaf in jax.tree.leaves(arrays)])
        return call(program, variant, *arrays)

    with mock.patch.object(Program, "__call__", watched):
        generate(engine, prompt_ids, max_tokens=12, ignore_eos=True, **params)
    pairs = list(zip(calls[-7:], calls[-6:], strict=False))
    assert len(pairs) == 6
    return max(sum(old != new for old, new in zip(*pair, strict=True)) for pair in pairs)


def compile_some(programs, folder):
    """-> what was built, by name and variant. Staging is one copy, and is meant to be no graph."""
    by_kind = defaultdict(list)
    for program in programs:
        if program.name != "stage":
            by_kind[program.name, program.kind].append(program)
    return {
        (program.name, program.kind, program.length): program.compile(folder / f"{name}{kind}{at}")
        for (name, kind), variants in by_kind.items()
        for at, program in enumerate(variants)
        if at in (0, len(variants) - 1) or program.length == 64
    }


def report(programs, built):
    with running() as engine:
        fresh = fresh_arguments(engine, "forward")
    # The few kernels before and after the layers are shared out among them.
    num_kernels = built["forward", None, 1].num_kernels
    return {
        "kernels_per_layer": round(num_kernels / QWEN3_4B["num_hidden_layers"], 2),
        "vocabulary_sorts": sum(count_sorts(program.lowered) for program in programs),
        "thunks_outside_graphs": sum(len(program.outside_graphs) for program in built.values()),
        "fresh_forward_arguments": fresh,
        "programs_lowered": len(programs),
        "programs_compiled": len(built),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON line last")
    parser.add_argument("--gpu-kernels", choices=CHOICES["gpu_kernels"], default="auto")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _, programs = trace_engine(Path(folder), QWEN3_4B, gpu_kernels=args.gpu_kernels)
        figures = report(programs, compile_some(programs, Path(folder)))
    lines = (f"{name:26}{value}" for name, value in figures.items())
    print(json.dumps(figures) if args.json else "\n".join(lines))


if __name__ == "__main__":
    main()
