"""Open a page in headless Chromium, with a profile of its own."""

import os
import shutil
import subprocess
from tempfile import TemporaryDirectory

import pytest

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def chromium(url, *flags):
    """Run Chromium on `url`, and give what it printed. Without Chromium, skip the test."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # or it refuses to start
    with TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = ["chromium", *_FLAGS, *as_root, f"--user-data-dir={profile}", *flags, url]
        done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def dom(url, width=1400, seconds=10):
    """The page as HTML, once its scripts have run for `seconds` of the browser's own clock.

    That clock stands still while a request is pending, and leaps when the page is idle.
    """
    patience = f"--virtual-time-budget={1000 * seconds}"
    return chromium(url, f"--window-size={width},1000", patience, "--dump-dom")
