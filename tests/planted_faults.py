"""`make faults`: plant each known privacy fault in a copy of the code, and see the tests fail."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TESTS = ["tests/pipeline/test_guarantee.py", "tests/training/test_guarantee_of_rules.py"]
TESTS += ["tests/pipeline/test_one_series.py", "tests/workloads/diffusion/test_tiles.py"]
TESTS += ["tests/pipeline/test_schema.py", "tests/privacy/test_votes.py"]
TESTS += ["tests/ledger/test_sides.py", "tests/pipeline/test_search.py"]
TESTS += ["tests/data/test_covariates.py"]
QUICK = (
    "(diffusion or of_rules or one_series or test_tiles or test_votes or test_sides"
    " or test_search or covariates_of_another or (raw_file and table))"
)


class Fault(NamedTuple):
    file: str
    sound: str
    faulty: str
    caught_by: str  # selects tests, to keep the command quick


NOISE = "self.noise_multiplier * self.bound"
FAULTS = {
    "halved noise": Fault(
        "privacy/mechanism.py",
        "(means, self.noise_std)",
        "(means, self.noise_std / 2)",
        "gets_the_noise",
    ),
    "no clipping": Fault(
        "training/trainer.py", "stream, noise.bound,", "stream, 1e30,", "neighbour and flat"
    ),
    "noise divided by the batch size": Fault(
        "privacy/mechanism.py", NOISE, f"{NOISE} / self.expected_batch_size", "gets_the_noise"
    ),
    "shuffling accounted as Poisson": Fault(
        "training/trainer.py",
        "self.mechanism.sample(self.records.unit_ids, coins)",
        "np.array_split(np.random.default_rng(step // (k := round(1 / self.mechanism.sample_rate)))"
        ".permutation(len(self.records.unit_ids)), k)[step % k]",
        "coin_of_its_own",
    ),
    "K matrices accounted as one": Fault(
        "privacy/clipping/bound/accumulator.py",
        "self.clip_norm / math.sqrt(len(self.blocks.names))",
        "self.clip_norm",
        "neighbour and per_matrix",
    ),
    "a scaler fitted on the data": Fault(
        "data/series/panel.py",
        "cast(pl.Float32)",
        "cast(pl.Float32).pipe(lambda x: (x - x.mean()) / x.std())",
        "neighbour and flat",
    ),
    "a divisor taken from the real batch": Fault(
        "training/trainer.py",
        "        self.history.record(updates, clipped)\n",
        "        self.history.record(updates, clipped)\n"
        '        object.__setattr__(noise, "expected_batch_size", max(len(clipped.norms), 1))\n',
        "divisor",
    ),
    "masks drawn from one public stream": Fault(
        "workloads/diffusion/records.py",
        'draws.uniform("mask", per_unit, shape.length).flatten(0, 1)',
        "torch.rand(len(windows), shape.length, generator=torch.Generator().manual_seed(0))",
        "neighbour and flat",
    ),
    "a sample rate taken from the real size": Fault(
        "stages/planning.py", "if dataset.population:", "if False:", "exact_number"
    ),
    "one key for every run": Fault(
        "privacy/stream.py", "secrets.token_bytes(32) if", "bytes(32) if", "never_share"
    ),
    "a rule's feedback and an update each given the whole step": Fault(
        "privacy/mechanism.py", "z * math.sqrt(whole / part)", "z", "huge_client and quantile"
    ),
    "feedback that is not clamped": Fault(
        "privacy/mechanism.py", ".clamp(-self.bound, self.bound)", "", "huge_client and dp_clac"
    ),
    "a histogram without noise": Fault(
        "training/trainer.py",
        "self.threshold.start_from(kind, shares * noise.expected_batch_size)",
        "self.threshold.start_from(kind, self.executor.votes(chosen, stream, kind, 0.0))",
        "huge_client and dp_lac",
    ),
    "falling noise accounted at its start": Fault(
        "privacy/mechanism.py",
        "Gaussian(**vars(stage), clip_norm",
        'Gaussian(**vars(stage) | {"noise_multiplier": self.noise_multiplier}, clip_norm',
        "huge_client and dynamic",
    ),
    "a replaced day noised as an added one": Fault(
        "privacy/mechanism.py", "ClassVar[int] = 2", "ClassVar[int] = 1", "noise_that_ran"
    ),
    "tiles one step too close": Fault(
        "workloads/diffusion/records.py",
        "length + self.reach - 1",
        "length + self.reach - 2",
        "meets_one_tile",
    ),
    "a day taken to begin with a step": Fault(
        "workloads/diffusion/records.py", "frequency) + 1 +", "frequency) +", "reach_of_a_span"
    ),
    "a register's day no wider than any other": Fault(
        "workloads/diffusion/records.py", " + format.cumulative", "", "allows_for_a_register"
    ),
    "no room for the hour that the clock repeats": Fault(
        "workloads/diffusion/records.py", "span += 2 * _CLOCK_CHANGE", "pass", "clock_repeats"
    ),
    "every window in a step, not spaced ones": Fault(
        "privacy/mechanism.py",
        "np.arange(offset, len(starts), apart)",
        "np.arange(offset, len(starts), 6)",
        "another_day and opposite",
    ),
    "tiles placed from the first reading": Fault(
        "workloads/diffusion/records.py",
        "ids, np.zeros_like(ids), ids,",
        "ids, np.zeros_like(ids), ids - ids[0] + panel.first_steps[0],",
        "missing_first_day",
    ),
    "a divisor that is not the period's tiles": Fault(
        "training/planning.py", "every_tile, spacing.tiles,", "every_tile, 5,", "noise_that_ran"
    ),
    "a vote for each row": Fault(
        "privacy/votes.py",
        "[secrets.choice(own) for own in rows.values()]",
        "[row for own in rows.values() for row in own]",
        "raw_file",
    ),
    "votes on many questions noised as one": Fault(
        "privacy/votes.py", "GaussianSum(math.sqrt(self.questions),", "GaussianSum(1,", "raw_file"
    ),
    "a label shown without a threshold": Fault(
        "privacy/votes.py", "count >= least", "True", "raw_file"
    ),
    "ranges kept as they were read": Fault(
        "data/table/propose.py",
        'draft.paid_fact("numbers", ranges,',
        'draft.paid_fact("numbers", {n: [0, columns[f"column {n}"].numbers(None).max()] '
        "for n in ranges},",
        "raw_file",
    ),
    "a schema left out of the statement": Fault(
        "stages/release.py", "[charge, *schemas.values(),", "[charge,", "raw_file"
    ),
    "the thresholds' delta not counted": Fault(
        "privacy/statement.py", "[delta, -threshold_delta(mechanisms)]", "[delta]", "comes_out_of"
    ),
    "a unit held out under one split and trained on under another": Fault(
        "ledger/sides.py",
        "each.side != other",
        "not each.side or each.side.is_held_out == side.is_held_out",
        "either_side",
    ),
    "a check without its bound": Fault(
        "privacy/mechanism.py", ".clamp(-self.bound, self.bound)", "", "one_extreme_unit"
    ),
    "all the trials of a search accounted as one": Fault(
        "training/search.py", '"steps": size * s.steps,', '"steps": s.steps,', "lists_every_sum"
    ),
    "a statistic noised again in each trial": Fault(
        "training/trainer.py",
        "if name not in self.totals:  # the trials",
        "if True:  # the trials",
        "nothing_twice",
    ),
    "a search that the held-out units do not pay for": Fault(
        "ledger/ledger.py", "cost.scores if side else None", "None", "pay_for_its_scores"
    ),
    "covariates that run on into the next unit's": Fault(
        "data/series/covariates.py", "bounds[units + 1]", "bounds[-1]", "covariates_of_another"
    ),
}


def run_tests(selection, fault=None):
    """What pytest prints on a copy of the code, and its exit status."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        for folder in ("dplib", "tasks", "tests", "examples"):
            shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.pyc"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        if fault:
            file = copy / "dplib" / fault.file
            file.write_text(file.read_text().replace(fault.sound, fault.faulty))
        command = [sys.executable, "-m", "pytest", "-qx", "--tb=line", *TESTS, "-k", selection]
        env = os.environ | {"PYTHONPATH": scratch}
        done = subprocess.run(command, cwd=copy, env=env, capture_output=True, text=True)
        return done.stdout, done.returncode


def main():
    printed, status = run_tests(QUICK)
    if status:
        sys.exit(f"the tests fail with no fault planted:\n{printed}")
    missed = []
    for name, fault in FAULTS.items():
        printed, status = run_tests(f"{QUICK} and {fault.caught_by}", fault)
        # A crash would show only that the fault was planted badly.
        caught = status == 1 and ("assert " in printed or "AssertionError" in printed)
        print(f"{'caught' if caught else 'MISSED'}: {name}", flush=True)
        if not caught:
            missed.append(f"{name}:\n{printed}")
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
