import numpy as np
import polars as pl
import torch
from PIL import Image
from sklearn.datasets import load_digits

from dplib import load
from tests.support.arrays import released


def test_a_release_labels_new_images_by_name(tmp_path, dplib):
    digits = load_digits()
    images = (15 * digits.images).astype(np.uint8)
    (tmp_path / "data").mkdir()
    np.savez(tmp_path / "data" / "digits.npz", images=images[:300], labels=digits.target[:300])
    (tmp_path / "new").mkdir()
    for number in range(300, 310):
        Image.fromarray(images[number]).save(tmp_path / "new" / f"{number}.png")
    dataset = {"kind": "images", "path": "data/digits.npz", "shape": [8, 8]}
    release = released(tmp_path, dataset | {"classes": [*range(10)]}, model={"name": "scattering"})

    dplib("verify", release)
    dplib("predict", release, "new", "-o", "labels.csv", cwd=tmp_path)
    written = pl.read_csv(tmp_path / "labels.csv")
    logits = load(release).model(torch.tensor(images[300:310, None]) / 255).detach()
    assert written["name"].to_list() == [f"new/{number}.png" for number in range(300, 310)]
    assert written["label"].to_list() == logits.argmax(1).tolist()
    np.testing.assert_allclose(written.drop("name", "label"), logits.softmax(1), atol=1e-5)
    assert "(rows, *(1, 8, 8))" in (release / "README.md").read_text()
