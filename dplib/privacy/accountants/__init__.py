"""Opacus's own accountants, loaded without the rest of Opacus.

`import opacus` brings in torch, its compiler and FSDP, which triples the time and the memory that
`dplib epsilon`, `plan` and `verify` need to start. The accountants need only NumPy and SciPy. So
this package searches Opacus's folder after its own, and `accountant.py` replaces the one module
there that imports the rest. A program that imports Opacus itself gets a separate, untouched copy.

Import the PRV accountant from `.prv`. It loads `scipy.signal`, which the ledger has no use for.
"""

from functools import lru_cache
from importlib import import_module
from importlib.metadata import distribution
from typing import Any

__path__.append(str(distribution("opacus").locate_file("opacus/accountants")))

_renyi: Any = import_module(".analysis.rdp", __name__)
# A pure function of rate, noise and order, which one epsilon asks five times for each order.
_renyi._compute_rdp = lru_cache(maxsize=2**14, typed=True)(_renyi._compute_rdp)

compute_rdp = _renyi.compute_rdp
RDPAccountant = import_module(".rdp", __name__).RDPAccountant
