"""Omniglot's `images_background` and `images_evaluation`, without the other image folders of its repository."""

from ..files import Files
from ..samples import Sample

_CHARACTER = r"images_{}(\.zip)?/(.*/)?[^/]+/character\d+/[^/]+\.png"


def read_omniglot(files: Files) -> list[Sample]:
    images = files.named(_CHARACTER.format("(background|evaluation)"))
    if not images:
        return []
    for half in ("background", "evaluation"):
        files.some(_CHARACTER.format(half), f"images_{half}.zip")
    by_name = {file.seen_as.parts[-3:]: file for file in images}
    return [by_name[key].sample("/".join(key[:2])) for key in sorted(by_name)]
