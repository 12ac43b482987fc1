from pathlib import Path

import pytest

from dplib.data.series.config import SeriesFormat
from dplib.data.text.config import TextDataset
from tests.support.readers import read_series


@pytest.fixture
def read(tmp_path):
    """Read text, bytes or a path; by default as hourly sums of the columns id, time and kwh."""

    def read(content, name="meters.csv", groups=(), **keys):
        path = content
        if not isinstance(content, Path):
            path = tmp_path / name
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        format = SeriesFormat(**{"unit": "id", "time": "time", "values": "kwh", **keys})
        return read_series(path, format, groups)

    return read


@pytest.fixture
def texts(tmp_path):
    """Declare a public data set of text, bytes or a path; by default from `facts` to `note`."""

    def texts(content, name="notes.csv", **keys):
        path = content
        if not isinstance(content, Path):
            path = tmp_path / name
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        task = {} if "label" in keys else {"target": "note"}
        keys = {"kind": "text", "input": "facts", "public": True, **task, **keys}
        return TextDataset(path=str(path), **keys)

    return texts
