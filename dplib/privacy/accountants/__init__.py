"""Opacus's own accountants, loaded without the rest of Opacus.

`import opacus` brings in torch, its compiler and FSDP, which takes seconds that every stage would
pay. The accountants need only NumPy and SciPy. So this package searches Opacus's folder after its
own, and `accountant.py` stands in for the one module there that imports the rest. A program that
imports Opacus itself gets a separate, untouched copy.
"""
# ruff: noqa: E402

from functools import lru_cache
from importlib.metadata import distribution

__path__.append(str(distribution("opacus").locate_file("opacus/accountants")))

from dplib.privacy.accountants.analysis import rdp as _analysis
from dplib.privacy.accountants.analysis.prv import PoissonSubsampledGaussianPRV
from dplib.privacy.accountants.analysis.rdp import compute_rdp
from dplib.privacy.accountants.prv import PRVAccountant
from dplib.privacy.accountants.rdp import RDPAccountant

__all__ = ["PRVAccountant", "PoissonSubsampledGaussianPRV", "RDPAccountant", "compute_rdp"]

# A pure function of rate, noise and order, which one epsilon asks five times for each order.
_analysis._compute_rdp = lru_cache(maxsize=2**14, typed=True)(_analysis._compute_rdp)
