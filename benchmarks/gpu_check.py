"""Everything that needs a GPU, in under 8 minutes, written as tables for docs/results.md.

    python -m benchmarks.gpu_check [--pack build/gpu-pack.tar.xz] [--device cpu] [--parts NAME ...]

Each part has its own process and time limit, and the file is written again after each. So a part
that fails or hangs loses no other. This module imports only the standard library, because on an
offline host the other packages are still in the pack of `benchmarks.gpu_pack`.
"""

import argparse
import os
import signal
import subprocess
import sys
import tarfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

_ROOT = Path(__file__).parents[1]
_SECONDS = 460  # in all
_LINES_OF_A_FAILURE = 40
_DESCRIBE = """
import platform, sys, torch
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("torch finds no GPU")
name = torch.cuda.get_device_name() if sys.argv[1] == "cuda" else "a CPU, as a rehearsal"
print(f"{name}, with torch {torch.__version__} and Python {platform.python_version()}")
"""


@dataclass(frozen=True)
class Part:
    """A command for Python. The rows of the table that it prints are kept, and its last line."""

    name: str
    arguments: list[str]
    seconds: float  # its share of the time; it also gets what the parts before it left over


@dataclass(frozen=True)
class Outcome:
    name: str
    failure: str | None
    printed: str
    errors: str
    seconds: float

    @property
    def table(self) -> list[str]:
        return [line for line in self.printed.splitlines() if line.startswith("| ")]

    @property
    def summary(self) -> str:
        *_, last = ["", *self.printed.strip().splitlines()]
        last = "" if last.startswith("|") else last.strip("= ").replace("|", "/")
        return "; ".join(filter(None, [self.failure, last])) or "see below"


def parts(device: str) -> list[Part]:
    """The parts in order. On a CPU the sizes are small, and the simulated device is tested."""
    on_gpu = device == "cuda"

    def benchmark(module: str, *arguments: str) -> list[str]:
        return ["-m", f"benchmarks.{module}", "--device", device, *arguments]

    def clipping(workload: str, seconds: float) -> Part:
        length = ["--seconds", "4"] if on_gpu else ["--seconds", "1", "--steps", "1"]
        return Part(workload, benchmark("clipping", "--workloads", workload, *length), seconds)

    tests = [
        "tests/device",
        "-q",
        "--tb=short",
        *(["-m", "gpu"] if on_gpu else ["-k", "simulated"]),
    ]
    large = [clipping("gpt2", 90), clipping("dit-64", 45)] if on_gpu else []
    return [
        Part("bound", benchmark("bound", "--rows", "1023" if on_gpu else "63"), 45),
        Part("training", benchmark("training", "--steps", "200" if on_gpu else "20"), 45),
        Part("noise", benchmark("noise"), 45),
        *large,
        clipping("cnn", 45),
        Part("tests", ["-m", "pytest", "-p", "no:cacheprovider", *tests], 135),
    ]


def run(part: Part, seconds: float, environment: dict[str, str]) -> Outcome:
    """Run a part, and end it with all its processes once `seconds` have passed."""
    began = time.monotonic()
    # Files, since a pipe would stay open for as long as any child process lived.
    with TemporaryFile("w+") as printed, TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            stdout=printed,
            stderr=errors,
            cwd=_ROOT,
            env=environment,
            start_new_session=True,
        )
        try:
            failure = "**failed**" if process.wait(seconds) else None
        except subprocess.TimeoutExpired:
            failure = "**ran out of time**"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        printed.seek(0)
        errors.seek(0)
        return Outcome(part.name, failure, printed.read(), errors.read(), time.monotonic() - began)


def page(machine: str, outcomes: list[Outcome]) -> str:
    """A row for each part, then the parts' own tables, then the last lines of any that failed."""
    tables = {"| Part | Result | Seconds |": list[str]()}
    for each in outcomes:
        next(iter(tables.values())).append(f"| {each.name} | {each.summary} | {each.seconds:.0f} |")
        if each.table:
            header, *rows = each.table
            tables.setdefault(header, []).extend(rows)
    blocks = [f"`make gpu-check` measured these on {machine}."]
    for header, rows in tables.items():
        blocks.append("\n".join([header, "|" + "---|" * (header.count("|") - 1), *rows]))
    for each in (each for each in outcomes if each.failure):
        lines = [
            line
            for text in (each.printed, each.errors)
            for line in text.splitlines()[-_LINES_OF_A_FAILURE:]
        ]
        blocks.append("\n".join([f"The end of the output of `{each.name}`:\n\n```", *lines, "```"]))
    return "\n\n".join(blocks) + "\n"


def run_all(
    chosen: list[Part], machine: str, output: Path, seconds: float, environment: dict[str, str]
) -> list[Outcome]:
    """Run the parts within `seconds`, and keep `output` up to date, with a whole log beside it."""
    deadline, outcomes = time.monotonic() + seconds, []
    scale = min(seconds / sum(part.seconds for part in chosen), 1)
    output.parent.mkdir(parents=True, exist_ok=True)
    for number, part in enumerate(chosen):
        reserved = scale * sum(later.seconds for later in chosen[number + 1 :])
        outcomes.append(outcome := run(part, deadline - time.monotonic() - reserved, environment))
        print(f"{part.name}: {outcome.summary}", file=sys.stderr, flush=True)
        output.write_text(page(machine, outcomes))
        logs = (f"==== {each.name}\n{each.printed}{each.errors}" for each in outcomes)
        output.with_suffix(".log").write_text("\n".join(logs))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description="Test and measure dplib on a GPU.")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--pack", type=Path, help="the file that `make gpu-pack` wrote")
    parser.add_argument("--parts", nargs="+", choices=[part.name for part in parts("cuda")])
    parser.add_argument("--output", type=Path, default=_ROOT / "build/gpu-check.md")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="for all the parts")
    options = parser.parse_args()
    chosen = [p for p in parts(options.device) if not options.parts or p.name in options.parts]
    if not chosen:
        parser.error("those parts run only on a GPU")
    if options.pack and not options.pack.is_file():
        parser.error(f"there is no {options.pack}; write it with `make gpu-pack`")

    began = time.monotonic()
    with TemporaryDirectory(prefix="dplib-") as scratch:
        paths = [str(_ROOT), os.environ.get("PYTHONPATH")]
        if options.pack:
            with tarfile.open(options.pack) as pack:
                pack.extractall(Path(scratch, "packages"), filter="data")
            paths.insert(1, str(Path(scratch, "packages")))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "DPLIB_HOME": str(Path(scratch, "home")),
            "HF_HUB_OFFLINE": "1",
        }
        machine = run(Part("machine", ["-c", _DESCRIBE, options.device], 0), 120, environment)
        if machine.failure:
            sys.exit(f"error: {machine.errors.strip()}; to rehearse on the CPU, add --device cpu")
        left = options.seconds - (time.monotonic() - began)
        outcomes = run_all(chosen, machine.summary, options.output, left, environment)
    print(options.output.read_text())
    print(f"Wrote {options.output}", file=sys.stderr)
    sys.exit(any(each.failure for each in outcomes))


if __name__ == "__main__":
    main()
