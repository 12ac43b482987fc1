"""Randomly initialised transformers models, and batches for them."""

import peft
import torch
import transformers

VOCABULARY, ROWS, WIDTH = 30, 5, 7
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
    "initializer_range": 0.3,
}
_T5 = {"d_model": 8, "d_ff": 16, "d_kv": 4, "num_layers": 1, "num_heads": 2}
_CONFIGS = {
    "bert": _SIZES,
    "llama": _SIZES | {"num_key_value_heads": 2},
    "gpt2": _SIZES | {"bos_token_id": 1, "eos_token_id": 1},
    "mixtral": _SIZES | {"num_key_value_heads": 2, "num_local_experts": 3},
    "t5": _T5 | {"vocab_size": VOCABULARY, "decoder_start_token_id": 0},
}


def auto_class(head):
    return getattr(transformers, f"AutoModelFor{head}")


def tiny(family, head, seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **_CONFIGS[family] | settings)
    return auto_class(head).from_config(config).eval()


def with_lora(model, task, **settings):
    config = peft.LoraConfig(r=2, task_type=task, init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).eval()


def with_prompt(model):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(model, config).eval()


def texts(rows=ROWS):
    """Rows of different lengths, padded on the right."""
    generator = torch.Generator().manual_seed(1)
    mask = (torch.arange(WIDTH) < WIDTH - torch.arange(rows)[:, None] % 5).long()
    tokens = torch.randint(2, VOCABULARY, (rows, WIDTH), generator=generator)
    return {"input_ids": tokens * mask, "attention_mask": mask}


def labelled(kind, rows=ROWS):
    batch, generator = texts(rows), torch.Generator().manual_seed(2)
    tokens = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    labels = {
        "class": torch.randint(3, (rows,), generator=generator),
        "classes": torch.randint(2, (rows, 3), generator=generator).float(),
        "number": torch.randn(rows, generator=generator),
        "numbers": torch.randn(rows, 3, generator=generator),
        "tags": (tokens % 3).where(tokens >= 0, -100),
        "tokens": tokens,
        "masked": tokens.masked_fill(torch.arange(WIDTH) % 2 == 1, -100),
    }
    if kind == "span":
        starts = torch.arange(rows) % 2
        return batch | {"start_positions": starts, "end_positions": starts + 1}
    return batch | {"labels": labels[kind]}
