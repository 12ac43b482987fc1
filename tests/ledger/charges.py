"""Accounts and charges for the tests of the ledger."""

from dataclasses import replace
from uuid import uuid4

from dplib.ledger.accounts import Account
from dplib.ledger.budget import Budget, Cost
from dplib.ledger.charges import Request
from dplib.privacy.statement import Gaussian

# So little noise that only adding admits it, and a delta that leaves an account that rule.
STEPS = Gaussian(sample_rate=0.05, noise_multiplier=0.3, steps=100, clip_norm=1.0)
COST = Cost((STEPS,), 2.0, 1e-6)


def homes(*marks, epsilon=10, delta=1e-5, order=None, unit="meter"):
    marks = frozenset(marks or ["name:homes"])
    return Account("homes", marks, marks - {"week:1"}, Budget(epsilon, delta, order), unit)


def public(*marks):
    return replace(homes(*marks), budget=None)


def reserve(ledger, account, key=None, cost=COST, fingerprint="f", **more):
    """Without a `key`, a training that is like no other."""
    more = {k: v if k == "metrics_epsilon" else frozenset(v) for k, v in more.items()}
    request = Request("main", frozenset([key or uuid4().hex]), fingerprint, cost, **more)
    return ledger.reserve(account, request)
