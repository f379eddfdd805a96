"""A tiny Qwen3 and its DSpark drafter."""

import json

import torch
from safetensors.torch import save_file

VOCAB_SIZE, HIDDEN_SIZE = 1024, 128
TARGET_CONFIG = dict(
    architectures=["Qwen3ForCausalLM"], model_type="qwen3", dtype="bfloat16", vocab_size=VOCAB_SIZE,
    hidden_size=HIDDEN_SIZE, intermediate_size=256, num_hidden_layers=3, num_attention_heads=2,
    num_key_value_heads=1, head_dim=64, max_position_embeddings=4096, tie_word_embeddings=False,
)  # fmt: skip
DRAFTER_CONFIG = TARGET_CONFIG | dict(
    architectures=["Qwen3DSparkModel"], num_hidden_layers=1, block_size=5, markov_rank=HIDDEN_SIZE,
    mask_token_id=1, target_layer_ids=[0, 1],
)  # fmt: skip


def make_backbone_weights(fields):
    head_dim, intermediate_size = fields["head_dim"], fields["intermediate_size"]
    layer = {
        "self_attn.q_proj": (HIDDEN_SIZE, HIDDEN_SIZE),
        "self_attn.o_proj": (HIDDEN_SIZE, HIDDEN_SIZE), "self_attn.k_proj": (head_dim, HIDDEN_SIZE),
        "self_attn.v_proj": (head_dim, HIDDEN_SIZE), "self_attn.q_norm": (head_dim,),
        "self_attn.k_norm": (head_dim,), "mlp.gate_proj": (intermediate_size, HIDDEN_SIZE),
        "mlp.up_proj": (intermediate_size, HIDDEN_SIZE),
        "mlp.down_proj": (HIDDEN_SIZE, intermediate_size), "input_layernorm": (HIDDEN_SIZE,),
        "post_attention_layernorm": (HIDDEN_SIZE,),
    }  # fmt: skip
    layers = range(fields["num_hidden_layers"])
    shapes = {f"layers.{i}.{name}": shape for i in layers for name, shape in layer.items()}
    return {
        f"{name}.weight": torch.randn(shape) / 50 if len(shape) == 2 else torch.ones(shape)
        for name, shape in (shapes | {"norm": (HIDDEN_SIZE,)}).items()
    }


def save_checkpoints(directory):
    """The target's next token mostly follows from its last one, which the Markov head knows.

    So some drafts are accepted and some are not. The head's sums are exact in any order.
    """
    torch.manual_seed(0)
    w1, w2 = torch.randint(-4, 5, (2, VOCAB_SIZE, HIDDEN_SIZE)) / 4
    target = {
        f"model.{name}": weight for name, weight in make_backbone_weights(TARGET_CONFIG).items()
    }
    target |= {"model.embed_tokens.weight": w1 / 2, "lm_head.weight": w2 / 2}
    drafter = make_backbone_weights(DRAFTER_CONFIG) | {
        "fc.weight": torch.randn(HIDDEN_SIZE, 2 * HIDDEN_SIZE) / 16,
        "hidden_norm.weight": torch.ones(HIDDEN_SIZE),
        "lm_head.weight": torch.randn(VOCAB_SIZE, HIDDEN_SIZE) / 32,
        "markov_head.markov_w1.weight": w1,
        "markov_head.markov_w2.weight": w2 * 3 / 4,
    }
    for name, fields, weights in (
        ("target", TARGET_CONFIG, target),
        ("drafter", DRAFTER_CONFIG, drafter),
    ):
        (directory / name).mkdir()
        (directory / name / "config.json").write_text(json.dumps(fields))
        save_file(
            {k: v.bfloat16() for k, v in weights.items()}, directory / name / "model.safetensors"
        )
