"""Pack what `benchmarks.gpu_check` needs on a Linux x86-64 host that has no network.

    python -m benchmarks.gpu_pack [--python-version 3.12]

The host brings torch, transformers, scikit-learn, pandas, pyarrow and Pillow, and what those need.
"""

import argparse
import lzma
import subprocess
import sys
import tarfile
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory

_ROOT = Path(__file__).parents[1]
_MOST_MIB = 60
# Each with those of its dependencies that the host lacks. constraints.txt gives the versions.
_WHEELS = [
    *("pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"),
    *("cryptography", "cffi", "pycparser"),
    *("opacus", "opt-einsum"),
    *("polars", "polars-runtime-32"),
    *("pandera", "typeguard", "typing-inspect", "mypy-extensions"),
    *("fairlearn", "narwhals"),
    *("pytest", "pluggy", "iniconfig"),
    *("sacrebleu", "colorama", "lxml", "portalocker", "tabulate"),
    *("nltk", "absl-py", "six"),
    *("peft", "accelerate"),
    *("platformdirs", "psutil", "python-calamine", "ruamel.yaml"),
]
_PURE_SOURCES = ["liac-arff", "rouge-score"]  # published without a wheel
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 29))]
# Most of the pack is the machine code of polars, which as a wheel would take 50 MiB alone.
_FILTERS = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 1}]


def main() -> None:
    parser = argparse.ArgumentParser(description="Pack the GPU check's packages.")
    parser.add_argument("--python-version", default="3.12", help="of the host")
    parser.add_argument("--output", type=Path, default=_ROOT / "build/gpu-pack.tar.xz")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        host = ["--only-binary", ":all:", "--python-version", options.python_version]
        _install(folder, *host, *(f"--platform={each}" for each in _PLATFORMS), *_WHEELS)
        _install(folder, *_PURE_SOURCES)
        _add_version(Path(folder))
        options.output.parent.mkdir(parents=True, exist_ok=True)
        partial = options.output.with_suffix(".partial")
        with (
            lzma.open(partial, "wb", filters=_FILTERS) as file,
            tarfile.open(fileobj=file, mode="w") as archive,
        ):
            archive.add(folder, ".")
    size = partial.replace(options.output).stat().st_size / 2**20
    print(f"Wrote {options.output}, of {size:.1f} MiB")
    if size >= _MOST_MIB:
        sys.exit(f"error: the pack should stay under {_MOST_MIB} MiB; leave a package out")


def _install(folder: str, *arguments: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    pinned = ["--constraint", str(_ROOT / "constraints.txt")]
    if subprocess.run([*pip, *pinned, "--target", folder, *arguments]).returncode:
        sys.exit("error: pip could not fetch the packages; pack on a machine that reaches PyPI")


def _add_version(folder: Path) -> None:
    """dplib runs from the checkout there, and reads its version from this metadata."""
    own = distribution("dplib-pipeline")
    info = folder / f"dplib_pipeline-{own.version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(own.read_text("METADATA") or "", encoding="utf-8")


if __name__ == "__main__":
    main()
