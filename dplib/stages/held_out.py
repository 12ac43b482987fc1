"""What the paid checks share: a paid model, its figures on the held-out units, and the charge."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dplib.ledger.accounts import Account
from dplib.ledger.budget import Cost
from dplib.ledger.charges import Charge
from dplib.ledger.ledger import Ledger
from dplib.own_code import changed_modules
from dplib.registry import workload_from
from dplib.stages.paid import paid_model
from dplib.stages.trained import INITIAL, RUN, WEIGHTS, ExperimentContext, parse_run
from dplib.workspace.ledgers import remember
from dplib.workspace.paths import cache_path

if TYPE_CHECKING:
    import torch

    from dplib.privacy.checks import Floats, HeldOutSums
    from dplib.workloads.base import Workload

# How far two units' losses may differ by chance alone, in a test that cannot look at that spread.
UNIT_SPREAD = 0.15


@dataclass
class HeldOut(ExperimentContext):
    """An experiment's held-out units, who pay for decisions from a budget of their own."""

    ledger: Ledger
    account: Account

    def opened(self, training: Charge) -> "tuple[Workload[Any], Any] | None":
        """A paid training's workload and model, unless it is lost or its code has changed."""
        if not (files := paid_model(self.ledger, training)):
            return None
        run = parse_run(self.name, files[RUN])
        if changed_modules(run.code):
            return None
        workload = workload_from(run.config | ({"code": run.code} if run.code else {}))
        workload = workload.with_cache(cache_path()).with_initial_weights(files.get(INITIAL))
        return workload, workload.from_weights(files[WEIGHTS])

    def losses(self, workload: "Workload[Any]", model: Any) -> "Floats":
        """Each held-out unit's loss on the present data."""
        return workload.service_losses(model, self.splits()["test"], self.device)

    @property
    def device(self) -> "torch.device":
        from dplib.training.devices import resolve_device

        # These stages run on the CPU box, also when the training ran on a GPU worker.
        return resolve_device("cpu" if self.experiment.runtime.device == "cpu" else "auto")

    def draw(self, fingerprint: str, cost: Cost, noised: "Callable[[HeldOutSums], object]") -> Any:
        """Charge for one noised sum and store it, or give the one that has this fingerprint."""
        from dplib.privacy.checks import HeldOutSums

        sums = HeldOutSums(noise_of(cost))
        charge = self.ledger.draw_once(
            self.account, self.name, fingerprint, cost, lambda: noised(sums)
        )
        remember(self.ledger)
        return answer_of(charge)


def answer_of(check: Charge) -> Any:
    """What a check drew."""
    return json.loads(check.result or "null")


def noise_of(cost: Cost) -> float:
    """The noise multiplier of a check."""
    [entry] = cost.mechanisms
    assert entry.kind == "gaussian"
    return entry.noise_multiplier
