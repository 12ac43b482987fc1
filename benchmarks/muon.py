"""Newton-Schulz on one matrix, in the plain form and in the Gram form.

python -m benchmarks.muon [--width 768] [--device cuda]
"""

from functools import partial

import torch
import typer

from benchmarks.timing import median_seconds
from dplib.files import keep_freed_memory
from dplib.optim.muon import coefficients, gram_form, normalize, plain_form
from dplib.params.training import Muon

ASPECTS = (1, 1.5, 2, 3, 4)


def main(width: int = 768, repeats: int = 3, device: str = "cpu") -> None:
    keep_freed_memory()
    settings = Muon()
    arguments = (coefficients(settings), settings.iterations)
    print("| Matrix | Plain | Gram | Gram's relative error |\n|---|---|---|---|")
    for aspect in ASPECTS:
        y = normalize(torch.randn(1, width, int(aspect * width), device=device), settings)
        forms = (partial(form, y, *arguments) for form in (plain_form, gram_form))
        plain, gram = (median_seconds(each, device, repeats) for each in forms)
        exact = plain_form(y.double(), *arguments)
        error = (gram_form(y, *arguments) - exact).norm() / exact.norm()
        print(f"| {width} x {y.shape[2]} | {plain:.3f} s | {gram:.3f} s | {error:.0e} |")


if __name__ == "__main__":
    typer.run(main)
