"""IBM Granite MoE: Llama's attention, softmax-routed experts, and four constant multipliers."""

from packhorse.backends.ops import Ops, Rope, T
from packhorse.formats.specs import Role
from packhorse.models.blocks import GroupedQueryAttention, Norm, Vocabulary, head_width
from packhorse.models.config import Config
from packhorse.models.model import Model
from packhorse.models.rope import read_rope


class SparseMoe:
    def __init__(self, model: Model, name: str) -> None:
        config, manifest, hidden = model.config, model.manifest, model.hidden_size
        experts, width = config.size("num_local_experts"), config.size("intermediate_size")
        self.top = config.size("num_experts_per_tok")
        if self.top > experts:
            raise config.error("num_experts_per_tok", f"is more than the {experts} experts")
        self.router = manifest.matrix({f"{name}.router.layer.weight": experts}, hidden, Role.ROUTER)
        gate_and_up = (f"{name}.input_linear.weight", (experts, 2 * width, hidden))
        self.gate = manifest.fused_experts(*gate_and_up, rows=range(width))
        self.up = manifest.fused_experts(*gate_and_up, rows=range(width, 2 * width))
        self.down = manifest.fused_experts(f"{name}.output_linear.weight", (experts, hidden, width), range(hidden))

    def __call__(self, ops: Ops[T], x: T) -> T:
        routing = ops.route(ops.linear(x, self.router), self.top)
        return ops.experts(x, routing, self.gate, self.up, self.down)


class Layer:
    def __init__(self, model: Model, name: str, rope: Rope) -> None:
        scale = model.config.number("attention_multiplier", 1.0)
        self.input_norm = Norm(model, f"{name}.input_layernorm")
        self.attention = GroupedQueryAttention(model, f"{name}.self_attn", rope, scale)
        self.post_attention_norm = Norm(model, f"{name}.post_attention_layernorm")
        self.moe = SparseMoe(model, f"{name}.block_sparse_moe")


class GraniteMoe(Model):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require("hidden_act", "silu")
        self.embedding_multiplier = config.number("embedding_multiplier", 1.0)
        self.residual_multiplier = config.number("residual_multiplier", 1.0)
        self.logits_scaling = config.number("logits_scaling", 1.0)
        rope = read_rope(config, head_width(self))
        self.vocabulary = Vocabulary(self)
        self.layers = [Layer(self, f"model.layers.{i}", rope) for i in range(config.size("num_hidden_layers"))]
        self.norm = Norm(self, "model.norm")

    def forward(self, ops: Ops[T], /) -> T:
        x = ops.scale(ops.embed(self.vocabulary.table), self.embedding_multiplier)
        for layer in self.layers:
            x = ops.add(x, layer.attention(ops, layer.input_norm(ops, x)), self.residual_multiplier)
            x = ops.add(x, layer.moe(ops, layer.post_attention_norm(ops, x)), self.residual_multiplier)
        x = ops.scale(self.norm(ops, ops.select_rows(x)), 1 / self.logits_scaling)  # cheaper before the head than after
        return ops.linear(x, self.vocabulary.head)
