"""Small exports of our own making, with ids and readings that no message may quote."""

import csv
import io
import math
import random
from datetime import datetime, timedelta

ID, READING = "0077", "0.4321"


def readings(homes=12, days=3, step=60, start=datetime(2024, 3, 11)):
    """(id, time, kWh): an evening peak, at each home's own level."""
    rng = random.Random(0)
    rows = [
        (f"{77 + home:04}", time, round((1 + home % 3) * (use + rng.random() / 10), 4))
        for home in range(homes)
        for minutes in range(0, days * 1440, step)
        for time in [start + timedelta(minutes=minutes)]
        for use in [0.3 + 0.2 * math.cos((time.hour - 19) * math.pi / 12)]
    ]
    rows[0] = (ID, start, float(READING))
    return rows


def bills(count=240):
    """(customer, age, kWh, tariff, paid). Each customer has two, and the older ones pay."""
    rng = random.Random(0)
    return [
        (f"{77 + row // 2:04}", age, round(rng.uniform(520, 8800), 2), tariff, paid)
        for row in range(count)
        for age in [rng.randint(21, 84)]
        for tariff, paid in [(rng.choice(["flat", "timed"]), "yes" if age > 50 else "no")]
    ]


def notes(count=120):
    """(author, note, urgency)."""
    things = ["oven", "heater", "café's pump"]
    return [
        (f"{77 + row // 2:04}", f'the {things[row % 3]} read "{way}", on day {row}', way)
        for row in range(count)
        for way in [["low", "high"][row % 5 > 2]]
    ]


def write(path, header, rows, separator=",", above="", encoding="utf-8", end="\n", **dialect):
    text = io.StringIO()
    lines = [header, *rows] if header else rows
    csv.writer(text, delimiter=separator, lineterminator=end, **dialect).writerows(lines)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((above + text.getvalue()).encode(encoding))
    return path


def german(path, header, rows):
    """As a German spreadsheet saves readings, with a title above them."""
    cells = [(id, f"{t:%d.%m.%Y}", f"{t:%H:%M}", str(kwh).replace(".", ",")) for id, t, kwh in rows]
    return write(path, header, cells, ";", "Lastgänge 2024;;;\r\n;;;\r\n", "cp1252", "\r\n")
