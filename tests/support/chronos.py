"""Tiny pretrained forecasters with random weights, so that no test downloads one."""

import torch

_SIZE = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
_PATCHES = {"input_patch_size": 16, "input_patch_stride": 16, "use_reg_token": True}


def save_bolt(folder, seed=0):
    """It reads 256 steps, and predicts 32."""
    from chronos.chronos_bolt import ChronosBoltModelForForecasting
    from transformers import T5Config

    own = {"context_length": 256, "prediction_length": 32}
    own["quantiles"] = [tenth / 10 for tenth in range(1, 10)]
    config = T5Config(
        **_SIZE, initializer_factor=0.5, decoder_start_token_id=0, chronos_config=own | _PATCHES
    )
    return _saved(ChronosBoltModelForForecasting, config, folder, seed)


def save_chronos_2(folder, seed=0):
    from chronos.chronos2 import Chronos2CoreConfig, Chronos2Model

    own = {"context_length": 256, "output_patch_size": 16, "max_output_patches": 8}
    own |= {"quantiles": [0.01, *(each / 20 for each in range(1, 20)), 0.99], "use_arcsinh": True}
    config = Chronos2CoreConfig(**_SIZE, initializer_factor=0.5, chronos_config=own | _PATCHES)
    return _saved(Chronos2Model, config, folder, seed)


def _saved(kind, config, folder, seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        kind(config).save_pretrained(folder)
    return folder
