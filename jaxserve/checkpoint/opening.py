"""Choose the reader of a checkpoint's tensors."""

from pathlib import Path

from jaxserve.checkpoint.configs.fields import Config, with_defaults
from jaxserve.checkpoint.configs.quantisation import read_quantisation
from jaxserve.checkpoint.converted import OrbaxFolder, is_converted
from jaxserve.checkpoint.expert_tensors import ExpertTensors
from jaxserve.checkpoint.gguf.header import HEADER_FILE
from jaxserve.checkpoint.gguf.tensors import GgufTensors
from jaxserve.checkpoint.mask_embedding import with_mask_embedding
from jaxserve.checkpoint.quantisation.fp4 import Mxfp4Tensors
from jaxserve.checkpoint.quantisation.kv_scales import with_kv_scales
from jaxserve.checkpoint.quantisation.published import PublishedTensors
from jaxserve.checkpoint.source import read_config
from jaxserve.checkpoint.tensors import SafetensorsFolder, ShapedTensors


def open_tensors(folder: Path) -> ExpertTensors:
    config = read_config(folder)
    return ExpertTensors(with_mask_embedding(with_kv_scales(_open(folder, config)), folder, config))


def _open(folder: Path, config: Config) -> ShapedTensors:
    if (folder / HEADER_FILE).exists() and not is_converted(folder):
        return GgufTensors(folder)
    scheme = read_quantisation(with_defaults(config))
    if is_converted(folder):
        return OrbaxFolder(folder, scheme)
    stored = SafetensorsFolder(folder)
    if not scheme:
        return stored
    return Mxfp4Tensors(stored) if scheme.layout == "mxfp4" else PublishedTensors(stored, scheme)
