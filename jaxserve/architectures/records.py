"""What a decoder is, whichever family it belongs to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_positions: int
    low_freq_factor: float
    high_freq_factor: float


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    attention_factor: float
    truncate: bool


@dataclass(frozen=True)
class DividedScaling:
    """Each pair is slowed by its own factor. GGUF files hold Llama 3's scaling in this form."""

    divisors: tuple[float, ...]


Scaling = Llama3Scaling | YarnScaling | DividedScaling


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Scaling | None
    fraction: float = 1.0  # of a head that turns
    sections: tuple[int, ...] = ()  # M-RoPE: pairs for time, row and column, interleaved


@dataclass(frozen=True)
class DeltaNet:
    """The Gated DeltaNet layers of a hybrid model, which keep a state in place of KV."""

    layers: tuple[int, ...]
    num_key_heads: int
    group: int  # value heads for each key head
    key_dim: int
    value_dim: int
    conv_tokens: int

    @property
    def conv_width(self) -> int:
        """A key head's query, key and values."""
        return 2 * self.key_dim + self.group * self.value_dim


@dataclass(frozen=True)
class Quantisation:
    """How a checkpoint's matrices were published."""

    layout: str  # fp8, compressed-tensors, awq, gptq, gptq_v2 or gguf
    bits: tuple[int, ...]
    group: int | None = None  # inputs that share a scale
    block: tuple[int, int] | None = None  # or outputs and inputs


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope: Rope
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_head: bool
    gated_attention: bool = False
    zero_centred_norms: bool = False
    delta: DeltaNet | None = None
    quantisation: Quantisation | None = None

    def is_recurrent(self, layer: int) -> bool:
        return self.delta is not None and layer in self.delta.layers
