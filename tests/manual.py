"""Reading the README and the pages under docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return _FENCED.sub("", read(page))


def blocks(page, language):
    return [code for kind, code in _FENCED.findall(read(page)) if kind == language]


def shell_lines(page):
    lines = (line for code in blocks(page, "sh") for line in code.splitlines())
    return [command for line in lines if (command := line.partition(" #")[0].strip())]


def rows(page, heading):
    """The cells of each row, in every table whose first column has a heading like this."""
    tables = re.findall(rf"^\| (?:{heading}) \|.*\n.*\n((?:\|.*\n)+)", prose(page), re.MULTILINE)
    lines = "".join(tables).splitlines()
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


def quoted(text):
    return re.findall("`(.*?)`", text)


def listed(page, heading):
    """The names in the first column of those tables."""
    return {name for first, *_ in rows(page, heading) for name in quoted(first)}


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
