"""The page in a sandboxed frame, as MLflow shows it, and under its rules for print."""

import html
import json
import re
from dataclasses import replace
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from dplib.report.page import render
from dplib.report.results import Service
from dplib.report.studies import studies_of
from dplib.results.history import History, Point, Version
from tests.report.arms import changed, with_diagnostics
from tests.support.browser import dom, needs_chromium

pytestmark = needs_chromium

MARKUP = '"><img src="/leak"><u>underlined</u>'
# No script runs in the frames. The page around them may look inside, which MLflow's may not.
FRAMES = """<link rel="icon" href="data:,"><pre></pre>
<iframe src="/report" sandbox="allow-same-origin" width="600"></iframe>
<iframe src="/report" sandbox="allow-same-origin" width="1400"></iframe>
<iframe src="/report" sandbox="allow-same-origin" width="720" title="print"></iframe>
<script>
onload = () => document.querySelector("pre").append(JSON.stringify([0, 1, 2].map(number => {
  const page = frames[number].document, all = query => [...page.querySelectorAll(query)];
  if (frames[number].frameElement.title == "print") {
    for (const {media} of [...page.styleSheets[0].cssRules].filter(rule => rule.media)) {
      media.mediaText = media.mediaText.replace("screen", "tv").replace("print", "all");
    }
  }
  const hidden = all("table, td").filter(each => !each.checkVisibility()).length;
  all("details").forEach(each => each.open = true);
  return {
    overflowing: all("html, .table, .overview :is(th, td)")
      .filter(each => each.scrollWidth > each.clientWidth + 1)
      .map(each => each.innerText.slice(0, 80)),
    lines: all(".overview tbody tr").map(each => each.offsetHeight),
    smallest: Math.min(...all(".overview small")
      .map(each => parseFloat(getComputedStyle(each).fontSize))),
    pictures: all("img").map(each => each.naturalWidth),
    deadLinks: all("a").filter(each => !page.getElementById(each.hash.slice(1))).length,
    foreign: all("u, b, i, script").length,
    hidden,
    text: page.querySelector("header").innerText,
  };
})));
</script>"""


def in_service(name, result):
    """An earlier model than the result's, beside one that was withheld, after three exports."""
    days = [datetime(2024, 1, day, tzinfo=UTC) for day in (1, 8, 15)]
    facts = {"workload": "classification", "trained": days[0], "epsilon": 1}
    version = Version(id="old", number=1, in_service=days[:1], **facts)
    points = [Point(version="old", time=x, methods=result.scores.methods, scored=9) for x in days]
    versions = [version, Version(id="new", withheld=MARKUP, **facts)]
    history = History(versions=versions, points=points)
    return Service(name=name, dataset="records", version=version, history=history, schedule=None)


@pytest.fixture(scope="module")
def served(federated):
    """The address of a report with a study of 30 arms, and every path that was asked for."""
    datasets, real = federated
    config = real.run.config | {"data": real.run.config["data"] | {"unit": MARKUP}}
    own_clients = changed(real.run, config=config, federated=None)
    first = replace(real, name="a-long-name-" + "x" * 28, study="s", run=own_clients)
    other = with_diagnostics(first, thresholds=[])
    arms = [replace(other, name=f"arm-{n}", fairness=[]) for n in range(29)]
    assert studies_of([first, *arms])[0].is_large
    services = {name: in_service(name, real) for name in ("late", first.name)}
    page = render(datasets, [first, *arms], {"late": MARKUP}, services=services)
    pages = {"/": FRAMES, "/report": page}
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(pages.get(self.path, "").encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_narrow_wide_or_printed_nothing_scrolls_sideways_is_fetched_or_becomes_markup(served):
    address, asked = served
    narrow, wide, printed = json.loads(
        html.unescape(re.search("<pre>(.*?)</pre>", dom(address))[1])
    )
    assert set(asked) == {"/", "/report"}
    for seen in (narrow, wide, printed):
        assert (seen["overflowing"], seen["deadLinks"], seen["foreign"]) == ([], 0, 0)
        assert seen["text"].count(MARKUP) == len(seen["lines"]) == 31
        assert len(seen["pictures"]) > 5
        assert all(seen["pictures"])
    assert narrow["smallest"] >= 10.5
    assert wide["hidden"] > printed["hidden"] == 0
    assert max(wide["lines"]) < min(narrow["lines"][1:]) < 170
