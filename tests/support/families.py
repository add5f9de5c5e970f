"""Small configs with the structure of the large models, spelled as their published ones are."""

from tests.support.tiny import LLAMA

_BASE = LLAMA | {"num_hidden_layers": 3, "moe_intermediate_size": 40, "num_experts_per_tok": 3, "pad_token_id": 256}
_DEEPSEEK_EXPERTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.827,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
_LATENT = {name: value for name, value in _BASE.items() if name != "head_dim"} | {
    "num_key_value_heads": 6,
    "q_lora_rank": 44,
    "kv_lora_rank": 36,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 16,
    "v_head_dim": 28,
}
YARN = {
    "type": "yarn",
    "factor": 64.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 4.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}

KIMI_K2 = _LATENT | _DEEPSEEK_EXPERTS | {"model_type": "kimi_k2", "rope_scaling": YARN}
DEEPSEEK_V3 = KIMI_K2 | {"model_type": "deepseek_v3", "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
KIMI_K25 = {"model_type": "kimi_k25", "text_config": KIMI_K2, "eos_token_id": 256, "tie_word_embeddings": False}
GLM4_MOE = (
    _BASE
    | _DEEPSEEK_EXPERTS
    | {"model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True, "partial_rotary_factor": 0.5}
)
GLM4_MOE_LITE = _LATENT | _DEEPSEEK_EXPERTS | {"model_type": "glm4_moe_lite"}
GLM_MOE_DSA = GLM4_MOE_LITE | {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 5,
    "head_dim": 20,  # not the rotated width, as in GLM-5.2
    "index_n_heads": 32,  # with few heads, relu makes many scores exactly 0, and transformers breaks ties anyhow
    "index_head_dim": 24,
    "index_topk": 21,
    "indexer_types": ["full", "full", "shared", "full", "shared"],
}
QWEN3 = _BASE | {"model_type": "qwen3"}
QWEN3_MOE = QWEN3 | {"model_type": "qwen3_moe", "num_experts": 12, "norm_topk_prob": True}

FAMILIES = {
    config["model_type"]: config
    for config in (DEEPSEEK_V3, KIMI_K2, KIMI_K25, GLM4_MOE, GLM4_MOE_LITE, GLM_MOE_DSA, QWEN3, QWEN3_MOE)
}
