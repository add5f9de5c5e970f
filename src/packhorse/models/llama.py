"""Llama, and the models that share its structure, such as SmolLM2."""

from packhorse.backends.ops import Ops, Rope, T
from packhorse.formats.specs import Role
from packhorse.models.blocks import GatedMlp, GroupedQueryAttention, Norm, Vocabulary, head_width
from packhorse.models.config import Config
from packhorse.models.model import Model
from packhorse.models.rope import read_rope


class Layer:
    def __init__(self, model: Model, name: str, rope: Rope) -> None:
        self.input_norm = Norm(model, f"{name}.input_layernorm")
        self.attention = GroupedQueryAttention(model, f"{name}.self_attn", rope, head_width(model) ** -0.5)
        self.post_attention_norm = Norm(model, f"{name}.post_attention_layernorm")
        self.mlp = GatedMlp(model, f"{name}.mlp", model.config.size("intermediate_size"), Role.EXPERT)


class Llama(Model):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require("hidden_act", "silu")
        config.require("mlp_bias", False)
        rope = read_rope(config, head_width(self))
        self.vocabulary = Vocabulary(self)
        self.layers = [Layer(self, f"model.layers.{i}", rope) for i in range(config.size("num_hidden_layers"))]
        self.norm = Norm(self, "model.norm")

    def forward(self, ops: Ops[T], /) -> T:
        x = ops.embed(self.vocabulary.table)
        for layer in self.layers:
            x = ops.add(x, layer.attention(ops, layer.input_norm(ops, x)))
            x = ops.add(x, layer.mlp(ops, layer.post_attention_norm(ops, x)))
        return ops.linear(self.norm(ops, ops.select_rows(x)), self.vocabulary.head)
