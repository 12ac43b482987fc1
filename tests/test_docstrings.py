"""The examples in the docstrings of the public names run, and print what they show."""

import doctest
import sys

import pytest

import dplib
from dplib.privacy import clipping

NAMES = ["fit", "load", "Statement", "clipped_sum", "AdaLNZero", "Bounds", "WindowShape"]
NAMES += ["Account", "PrivateLoop", "per_sample_loss", "replace_batch_norm"]
CLIPPING = ["Clipper", "Client", "Blocks", "hidden_matrices", "stand_in_like"]


@pytest.mark.parametrize("name", NAMES + CLIPPING)
def test_the_example_of_a_public_name_holds(name):
    documented = getattr(dplib if name in NAMES else clipping, name)
    names = dict(vars(sys.modules[documented.__module__]))
    example = doctest.DocTestParser().get_doctest(documented.__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
