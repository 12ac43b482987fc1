import json

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from tests.support.arrays import side


@pytest.fixture(scope="session")
def digits():
    """A training side and a test side."""
    pixels, labels = load_digits(return_X_y=True)
    table = side(labels, pixels=(15 * pixels).astype(np.uint8))
    return table[:1500], table[1500:]


@pytest.fixture(params=["resnet", "vit"])
def backbone(request, tmp_path):
    """The folder of a tiny image model with random weights."""
    transformers = pytest.importorskip("transformers")
    sizes = {
        "resnet": {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]},
        "vit": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        | {"num_attention_heads": 1, "image_size": 48},
    }
    config = transformers.AutoConfig.for_model(request.param, **sizes[request.param])
    folder = tmp_path / "backbone"
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    figures = {"size": {"shortest_edge": 32}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(figures))
    return folder
