"""Where the recipes' public texts are published, and the SHA-256 of each file where it is known."""

from dataclasses import dataclass

_E2E = "https://github.com/tuetschek/e2e-dataset/releases/download/v1.0.0/e2e-dataset.zip"
_DART = "https://raw.githubusercontent.com/Yale-LILY/dart/master/data/v1.1.1"


@dataclass(frozen=True)
class Part:
    """One file of a corpus."""

    name: str
    url: str  # of the file, or of the archive that holds it
    sha256: str | None = None  # of the file itself, unpacked
    stand_in: str | None = None  # another file that a local folder may have in its place


def _dart(name: str, sha256: str) -> Part:
    return Part(name, f"{_DART}/{name}", sha256)


CORPORA: dict[str, dict[str, Part]] = {
    "e2e": {
        "train": Part(
            "trainset.csv", _E2E, "f27d48df45815288ab15619d47a79028c300fbb7f42e373668aba0b98c1d57c6"
        ),
        "dev": Part(
            "devset.csv", _E2E, "fc26b78cdb849c80545f513b223d1e051138b43882eeb79e3eb153e689c864f9"
        ),
        "test": Part(
            "testset_w_refs.csv",
            _E2E,
            "edc8db685e39bb9824d5bd70c18b1c9b0412d14b527aa960e2d1c8251ee15ccd",
        ),
    },
    "dart": {
        "train": Part(
            "dart-v1.1.1-full-train.json",
            f"{_DART}/dart-v1.1.1-full-train.json",
            stand_in="dart-v1.1.1-train-regrouped.json",
        ),
        "dev": _dart(
            "dart-v1.1.1-full-dev.json",
            "56606eac12baa7f0ddb81c61890f9f1a95bace4df8f8989852786358fe5d2b88",
        ),
        "test": _dart(
            "dart-v1.1.1-full-test.xml",
            "4f6994d633030278798c114555549a13202780fe0d78ee2e7ac7dcce45a8e233",
        ),
    },
}
