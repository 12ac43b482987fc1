"""The first stage, which needs no settings and so loads no slow library."""

import shutil

from dplib.files import write_file, write_json
from dplib.startup import shareable_files
from dplib.workspace.paths import DATA, RELEASES, out

DATA_LINK = out(".data")  # hidden, since `rm -r out/*/` would follow it


def setup() -> None:
    """Make what `plan` and `restore` depend on, which DVC wants to find before it runs them."""
    link_data()
    with shareable_files():
        write_file(RELEASES / ".keep", b"")
    write_json(out("watch") / "setup", "done")


def link_data() -> None:
    """Give data/ a second name, by which `plan` depends on it and yet runs before data.dvc."""
    if DATA_LINK.is_symlink():
        return
    if DATA_LINK.exists():  # a copy of the workspace may have followed the link
        shutil.rmtree(DATA_LINK)
    DATA_LINK.parent.mkdir(exist_ok=True)
    if DATA.exists():
        DATA_LINK.symlink_to(".." / DATA)
    else:  # `dvc repro --pull` is about to fetch data/
        DATA_LINK.mkdir()
