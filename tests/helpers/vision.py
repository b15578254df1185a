"""Tiny checkpoints that read images, as tests/checks/oracle_vision.py stored them."""

import json

from tests.helpers.families import FOLDER, write_checkpoint
from tests.helpers.media_cases import pixels

PATH = FOLDER.with_name("vision.json")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NUM_OUTPUT = 12
SHAPES = [(50, 95), (120, 37)]
SMOLVLM_SHAPES = [(300, 1400), (640, 480), (90, 90)]
TILES = [f"<row_{i}_col_{j}>" for i in range(1, 4) for j in range(1, 4)]
# The tokens that are added to tiny-qwen3's, from this id on.
FIRST_ID = 550
TOKENS = ["<image>", "<start_of_image>", "<end_of_image>", "<video>"]
TOKENS += ["<fake_token_around_image>", "<global-img>", *TILES]
QWEN = {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 2500}}
QWEN |= dict.fromkeys(["image_mean", "image_std"], (0.5, 0.4, 0.3))
GEMMA4 = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
# name -> what its template writes for an image, and the settings of its processor.
TINY_MODELS = {
    "idefics3": ("<image>", {"size": {"longest_edge": 70}, "max_image_size": {"longest_edge": 26}}),
    "qwen3_vl": ("<start_of_image><image><end_of_image>", QWEN),
    "qwen3_vl_moe": ("<start_of_image><image><end_of_image>", QWEN),
    "gemma3": ("<start_of_image>", {"size": {"height": 40, "width": 40}}),
    "gemma4": ("<image>", GEMMA4),
    "gemma4_unified": ("<image>", GEMMA4),
}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{{ '\\n' }}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'MARK' }}{% endfor %}{% endfor %} assistant:"
)


def chat(image_part, shapes=SHAPES):
    parts = [image_part(pixels(*shape)) for shape in shapes]
    parts.insert(
        1, {"type": "text", "text": "Describe the colours and the shapes that you can see."}
    )
    return [{"role": "user", "content": parts}]


def stored(name):
    return json.loads(PATH.read_bytes())[name]


def write_vision_model(name, folder, entry=None):
    entry, (mark, processor) = entry or stored(name), TINY_MODELS[name]
    write_checkpoint(folder, entry["config"], entry["shapes"])
    keys = json.loads((folder / "tokenizer.json").read_bytes())
    like = keys["added_tokens"][0]
    keys["added_tokens"] += [
        like | {"id": at, "content": x} for at, x in enumerate(TOKENS, FIRST_ID)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(keys))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("MARK", mark))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder
