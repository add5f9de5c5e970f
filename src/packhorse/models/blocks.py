"""Blocks that architectures share. Each declares its weights when built, and applies them when called."""

from packhorse.backends.ops import Ops, Rope, T
from packhorse.formats.specs import Role
from packhorse.models.model import Model


def head_width(model: Model) -> int:
    width = model.config.size("head_dim", model.hidden_size // model.config.size("num_attention_heads"))
    if width == 0:
        raise model.config.error("num_attention_heads", "is more than hidden_size")
    return width


class Norm:
    def __init__(self, model: Model, name: str) -> None:
        self.gain = model.manifest.vector({f"{name}.weight": model.hidden_size})
        self.epsilon = model.config.number("rms_norm_eps", 1e-6)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.norm(x, self.gain, self.epsilon)


class Linear:
    """One product for several projections of the same input, given by name and output width."""

    def __init__(self, model: Model, widths: dict[str, int], columns: int, *, bias: bool) -> None:
        self.matrix = model.manifest.matrix({f"{name}.weight": rows for name, rows in widths.items()}, columns)
        self.bias = model.manifest.vector({f"{name}.bias": rows for name, rows in widths.items()}) if bias else None

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.linear(x, self.matrix, self.bias)


class Vocabulary:
    """The two ends of a model: the embedding table, and the head that may be the same matrix."""

    def __init__(self, model: Model) -> None:
        self.table = model.manifest.matrix({"model.embed_tokens.weight": model.vocab_size}, model.hidden_size)
        tied = model.config.flag("tie_word_embeddings", False)
        self.head = (
            self.table if tied else model.manifest.matrix({"lm_head.weight": model.vocab_size}, model.hidden_size)
        )


class GroupedQueryAttention:
    def __init__(self, model: Model, name: str, rope: Rope, scale: float) -> None:
        config, width = model.config, head_width(model)
        heads = config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.error("num_key_value_heads", f"does not divide the {heads} attention heads")
        self.rope, self.scale = rope, scale
        self.q_width, self.kv_width = heads * width, kv_heads * width
        bias = config.flag("attention_bias", False)
        qkv = {f"{name}.q_proj": self.q_width, f"{name}.k_proj": self.kv_width, f"{name}.v_proj": self.kv_width}
        self.qkv_proj = Linear(model, qkv, model.hidden_size, bias=bias)
        self.o_proj = Linear(model, {f"{name}.o_proj": model.hidden_size}, self.q_width, bias=bias)
        self.keys = model.cache(f"{name}.keys", kv_heads, width, token_minor=True)
        self.values = model.cache(f"{name}.values", kv_heads, width, token_minor=False)

    def __call__(self, ops: Ops[T], x: T) -> T:
        k_start, v_start = self.q_width, self.q_width + self.kv_width
        qkv = self.qkv_proj(ops, x)
        qk = ops.rotate(ops.columns(qkv, 0, v_start), self.rope)
        ops.store(ops.columns(qk, k_start, v_start), self.keys)
        ops.store(ops.columns(qkv, v_start, v_start + self.kv_width), self.values)
        return self.o_proj(ops, ops.attend(ops.columns(qk, 0, k_start), self.keys, self.values, self.scale))


class GatedMlp:
    def __init__(self, model: Model, name: str, width: int, role: Role) -> None:
        self.gate = model.manifest.matrix({f"{name}.gate_proj.weight": width}, model.hidden_size, role)
        self.up = model.manifest.matrix({f"{name}.up_proj.weight": width}, model.hidden_size, role)
        self.down = model.manifest.matrix({f"{name}.down_proj.weight": model.hidden_size}, width, role)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.linear(ops.gated_linear(x, self.gate, self.up), self.down)
