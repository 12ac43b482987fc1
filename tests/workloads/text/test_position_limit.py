from types import SimpleNamespace

import pytest
import torch
from transformers import (
    Gemma3Config,
    Gemma3TextConfig,
    RobertaConfig,
    RobertaForCausalLM,
    XLNetConfig,
)
from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding

from dplib.workloads.common.text.models import position_limit

LONG = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
LONG |= {"factor": 4.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


@pytest.mark.parametrize("is_nested", [False, True])
def test_within_the_limit_a_longer_row_does_not_move_the_positions_of_another(is_nested):
    config = Gemma3TextConfig(
        head_dim=8,
        max_position_embeddings=64,
        rope_parameters={
            "full_attention": LONG,
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    )
    whole = Gemma3Config(text_config=config) if is_nested else config
    limit, rotary = position_limit(SimpleNamespace(config=whole)), Gemma3RotaryEmbedding(config)

    def start(width):
        return rotary(torch.zeros(1), torch.arange(width)[None], "full_attention")[0][0, :4]

    assert torch.equal(start(4), start(limit))
    assert not torch.equal(start(4), start(limit + 1))


def test_the_limit_is_the_longest_row_that_a_model_with_a_head_takes():
    size = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 9}
    network = RobertaForCausalLM(RobertaConfig(max_position_embeddings=18, is_decoder=True, **size))
    network(torch.full((1, position_limit(network)), 5))
    with pytest.raises((IndexError, RuntimeError)):
        network(torch.full((1, position_limit(network) + 1), 5))
    assert position_limit(SimpleNamespace(config=XLNetConfig())) is None
