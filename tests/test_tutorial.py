"""Run every command of docs/tutorial.md, on an export in an awkward spelling."""

import csv
import json
import re
import subprocess
from pathlib import Path

from tests.workspace.exports import ID, READING, german, readings


def commands():
    page = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
    return "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()


def test_the_tutorial_leads_from_an_export_to_a_verified_release(tmp_path):
    header = ["Zähler-Nr.", "Datum", "Uhrzeit", 'Verbrauch "${netto}": kWh']
    rows = readings(homes=8, days=11, step=180)
    german(tmp_path / "readings.csv", header, rows)
    done = subprocess.run(
        ["sh", "-ec", "\n".join(commands())],
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    printed = (done.stdout + done.stderr).replace(str(tmp_path), "")
    assert done.returncode == 0, printed
    assert not re.search(rf"\b{ID}\b|{READING}|Traceback", printed)

    statement = json.loads((tmp_path / "study/release/main/statement.json").read_text())
    assert (statement["unit"], statement["population"]) == ("Zähler-Nr.", 10)
    assert 2.9 < statement["epsilon"] <= 3
    assert "Do not share this release" in statement["not_covered"][0]
    with (tmp_path / "forecasts.csv").open(encoding="utf-8") as file:
        first_day = [row for row in csv.DictReader(file) if row["unit"] == ID]
    assert (first_day[0]["time"], first_day[0]["channel"]) == ("2024-03-22 00:00:00", header[3])
    last_day = [kwh for id, _, kwh in rows if id == ID][-8:]
    errors = [abs(float(row["mean"]) - kwh) for row, kwh in zip(first_day, last_day, strict=True)]
    assert sum(errors) / 8 < 0.08  # a flat forecast misses by about 0.13
