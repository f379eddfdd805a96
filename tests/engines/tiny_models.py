"""A tiny random target with a tokenizer, and a random drafter for it."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from bench.models.qwen3_drafter import Qwen3Drafter, make_config
from bench.models.target import extract_features, load_target
from bench.models.widening import ModelSizes

VOCAB_SIZE, BLOCK_SIZE, EOS_TOKEN_ID = 96, 4, 2
TARGET_FIELDS = dict(
    vocab_size=VOCAB_SIZE, hidden_size=48, intermediate_size=40, num_hidden_layers=6, head_dim=16,
    num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=256, rope_theta=50.0,
    rms_norm_eps=0.02,  # large enough that an error in eps changes the logits
)  # fmt: skip
WIDE_SIZES = ModelSizes(
    vocab_size=200, hidden_size=180, intermediate_size=100, num_hidden_layers=8, head_dim=32,
    num_attention_heads=9, num_key_value_heads=3,
)  # fmt: skip


def randomize_weights(model):
    """Give every weight, those of the norms included, a visible effect on the logits."""
    for weight in model.parameters():
        if weight.requires_grad and weight.dim() == 1:
            weight.data.uniform_(0.5, 1.5)
        elif weight.requires_grad:
            weight.data.normal_(std=weight.shape[1] ** -0.5)


def save_target(directory, model_type="llama"):
    """The Llama has tied embeddings, as SmolLM2 does."""
    torch.manual_seed(0)
    is_tied = model_type == "llama"
    config = transformers.AutoConfig.for_model(
        model_type, **TARGET_FIELDS, tie_word_embeddings=is_tied
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize_weights(model)
    model.save_pretrained(directory)
    words = ["<unk>", "<reply>", "<end>", "▁education", "▁physics", *(f"▁{n}" for n in range(91))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", bos_token="<reply>",
        chat_template="{{ messages[0].content }}{% if add_generation_prompt %}<reply>{% endif %}",
    ).save_pretrained(directory)  # fmt: skip


def make_models(directory, model_type="llama", device="cpu", dtype=torch.float32):
    """Save `directory`/target, and return that target and an untrained drafter."""
    save_target(directory / "target", model_type)
    target = load_target(directory / "target", torch.device(device), dtype)
    return target, Qwen3Drafter(make_config(target.config, 2, BLOCK_SIZE, 16), target)


def save_random_models(directory, model_type="llama"):
    target, drafter = make_models(directory, model_type)
    randomize_weights(drafter)
    drafter.save_checkpoint(directory / "drafter")
    return target, drafter


def make_random_sequences(target, drafter, num_sequences=2, length=24):
    tokens = torch.randint(VOCAB_SIZE, (num_sequences, length))
    prompt_lengths = torch.full([num_sequences], 3)
    return extract_features(target, drafter.config.target_layer_ids, tokens, prompt_lengths)
