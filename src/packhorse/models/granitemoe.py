"""IBM Granite MoE: Llama's attention, softmax-routed experts in fused tensors, and four constant multipliers."""

from packhorse.backends.ops import Ops, Router, T
from packhorse.formats.specs import Role
from packhorse.models.attention import GroupedQueryAttention
from packhorse.models.blocks import Block
from packhorse.models.config import Config
from packhorse.models.decoder import Decoder
from packhorse.models.moe import Moe, experts_per_token


class GraniteMoe(Decoder):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embedding_multiplier = config.number("embedding_multiplier", 1.0)
        self.residual_multiplier = config.number("residual_multiplier", 1.0)
        self.logits_scaling = config.number("logits_scaling", 1.0)

    def attention(self, name: str, index: int) -> Block:
        return GroupedQueryAttention(self, name, scale=self.config.number("attention_multiplier", 1.0))

    def mlp(self, layer_name: str, index: int) -> Block:
        name, manifest, hidden = f"{layer_name}.block_sparse_moe", self.manifest, self.hidden_size
        experts, width = self.config.size("num_local_experts"), self.config.size("intermediate_size")
        gate_and_up = (f"{name}.input_linear.weight", (experts, 2 * width, hidden))
        return Moe(
            manifest.matrix({f"{name}.router.layer.weight": experts}, hidden, Role.ROUTER),
            Router(experts_per_token(self.config, experts)),
            gate=manifest.fused_experts(*gate_and_up, range(width)),
            up=manifest.fused_experts(*gate_and_up, range(width, 2 * width)),
            down=manifest.fused_experts(f"{name}.output_linear.weight", (experts, hidden, width), range(hidden)),
        )

    def forward(self, ops: Ops[T], /) -> T:
        x = ops.scale(ops.embed(self.table), self.embedding_multiplier)
        for layer in self.layers:
            x = ops.add(x, layer.attention(ops, layer.input_norm(ops, x)), self.residual_multiplier)
            x = ops.add(x, layer.mlp(ops, layer.post_attention_norm(ops, x)), self.residual_multiplier)
        x = ops.scale(self.norm(ops, ops.select_rows(x)), 1 / self.logits_scaling)  # cheaper before the head than after
        return ops.linear(x, self.head)
