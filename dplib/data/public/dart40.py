"""DART-40, a task of forty classes: which predicate does a sentence of DART put into words?"""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from dplib.data.io.files import find_files, open_sources, write_whole
from dplib.data.io.formats.dart import json_entry
from dplib.data.public.download import fetch_corpus
from dplib.errors import InputError

CLASSES = 40
_SPLITS = ("train", "dev")


def fetch_dart40(data_dir: Path, data_from: Path | None) -> None:
    """Write the distinct texts of single triples, labelled by the commonest predicates."""
    target = data_dir / "dart40" / "texts.jsonl"
    if target.exists():
        return
    labels: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as scratch:
        fetch_corpus("dart", Path(scratch), data_from, _SPLITS)
        for split in _SPLITS:
            [file] = find_files(Path(scratch, "dart", split))
            for text, predicate in _single_triples(file):
                labels.setdefault(text, predicate)
    counts = Counter(labels.values())
    kept = sorted(counts, key=lambda predicate: (-counts[predicate], predicate))[:CLASSES]
    lines = "".join(
        json.dumps({"text": text, "predicate": predicate}) + "\n"
        for text, predicate in sorted(labels.items())
        if predicate in kept
    )
    write_whole(target, lambda partial: partial.write_text(lines))


def _single_triples(file: Path) -> Iterator[tuple[str, str]]:
    """Each text of an entry with one triple, and that triple's predicate in lower case."""
    for source in open_sources(file):
        try:
            entries = json.loads(source.read())
        except ValueError:
            entries = None
        if not (isinstance(entries, list) and all(isinstance(each, dict) for each in entries)):
            raise InputError(f"{file.name}: is not a JSON list of DART's entries. Get it again.")
        for number, entry in enumerate(entries, 1):
            triples, references = json_entry(entry, f"{file.name}, entry {number}")
            if len(triples) == 1:
                predicate = entry["tripleset"][0][1].lower()
                texts = (text.strip() for text, _ in references if isinstance(text, str))
                yield from ((text, predicate) for text in texts if text)
