"""Have llama.cpp's converter write the GGUF files in data, each of which is a whole random model.

pip install ".[oracle]" sentencepiece
python -m tests.checks.oracle_gguf LLAMA_CPP_SOURCE [NAME ...]
"""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers import drafters
from tests.helpers.families import FOLDER, write_family
from tests.helpers.random_models import write_model
from tests.helpers.random_qwen3_5 import write_qwen3_5

FAMILIES = ["qwen3_moe", "qwen3_5_moe", "gemma3", "gemma4", "gemma4-experts", "gpt_oss-mxfp4"]
FAMILIES += ["ministral3", "phi3", "smollm3", "granite", "granitemoe", "olmo2"]
WRITERS = {name: functools.partial(write_family, name) for name in FAMILIES}
WRITERS |= {name: functools.partial(write_model, name) for name in ("llama", "qwen2")}
WRITERS["qwen3_5"] = write_qwen3_5
WRITERS["mtp"] = lambda folder: drafters.write_target(drafters.case("mtp"), folder)
# The converter knows a tokenizer by its family or a hash, and has never seen ours.
SCRIPT = """
import runpy
from conversion import base, gemma, phi
base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
gemma.Gemma4Model.set_vocab = phi.Phi3MiniModel.set_vocab = base.TextModel._set_vocab_gpt2
runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")
"""


def write_gguf(llama_cpp, name, scratch):
    model = WRITERS[name](scratch)
    if name in (*FAMILIES, "mtp"):
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        (model / "tokenizer_config.json").write_text(json.dumps(settings))
    folder = FOLDER if name in FAMILIES else FOLDER.with_name("quantised")
    folder = drafters.FOLDER if name == "mtp" else folder
    arguments = [model, "--outtype", "bf16", "--outfile", folder / f"{name}.gguf"]
    arguments += ["--no-mtp"] * name.startswith("qwen3_5")
    subprocess.run([sys.executable, "-c", SCRIPT, *arguments], cwd=llama_cpp, check=True)


if __name__ == "__main__":
    for name in sys.argv[2:] or WRITERS:
        with tempfile.TemporaryDirectory() as scratch:
            write_gguf(sys.argv[1], name, Path(scratch) / name)
