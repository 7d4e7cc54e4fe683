"""Makes several files of a folder change in the same instant. Only `owner` calls this.

A rename changes one name at a time, so a crash between two renames could leave a new
adapter_config.json beside old weights. Instead, each name first becomes a link that leads through
one shared link, `shown`, to its old content:

    adapter_config.json  ->  .minilora-links/shown/adapter_config.json
    .minilora-links/shown  ->  old

Pointing `shown` at the new files is a single rename. The caller then renames each new file over
its link, which changes nothing that a reader sees.
"""

import os
import shutil
from pathlib import Path

from minilora.formats.run_folder.names import LINKS
from minilora.system.disk import sync


def link_target(name: str) -> str:
    """Relative, so that it survives a move of the whole folder."""
    return "../" * name.count("/") + f"{LINKS}/shown/{name}"


def is_switched(folder: Path, name: str) -> bool:
    file = folder / name
    return file.is_symlink() and os.readlink(file) == link_target(name)


def switch(folder: Path, source: str, names: list[str]) -> None:
    """Show `names` as they are in the subfolder `source`. One that is not there disappears."""
    links = folder / LINKS

    def link(place: Path, target: str) -> None:
        made = links / "link"
        made.unlink(missing_ok=True)
        made.symlink_to(target)
        place.parent.mkdir(exist_ok=True)
        made.replace(place)

    if not (links / "shown").is_symlink():  # If it is one, this part was done before a crash.
        shutil.rmtree(links, ignore_errors=True)
        for name in names:
            second_name = links / "old" / name
            second_name.parent.mkdir(parents=True, exist_ok=True)
            if (folder / name).exists():
                second_name.hardlink_to((folder / name).resolve())
        link(links / "shown", "old")
    for name in names:
        link(folder / name, link_target(name))
    link(links / "shown", f"../{source}")
    sync(links)
