"""The text model of a multimodal Mistral, which is a Mistral or a Ministral 3."""

from jaxserve.checkpoint.configs.families import ministral3, mistral
from jaxserve.checkpoint.configs.fields import Config, read_group, refuse_others, with_defaults
from jaxserve.checkpoint.configs.records import Architecture


def read(config: Config) -> Architecture:
    text = read_group(config, "text_config")
    refuse_others(text, {"model_type": ("mistral", "ministral3")})
    family = ministral3 if text.get("model_type") == "ministral3" else mistral
    return family.read(with_defaults(config, tie_word_embeddings=True))
