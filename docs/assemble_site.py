"""Copies the manual to build/pages in the repository's own layout, so that one link serves GitHub and the site."""

import re
import shutil
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = ROOT / "build" / "pages"
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=\))")


def write(name: Path, content: bytes) -> None:
    (PAGES / name).parent.mkdir(parents=True, exist_ok=True)
    (PAGES / name).write_bytes(content)


def on_site(page: Path, link: re.Match[str]) -> str:
    """Brings in a linked picture, and gives a linked source file a page, since a browser would download it."""
    target = (page.parent / link[0]).resolve()
    if not target.is_file() or target.suffix == ".md":
        return link[0]
    name = target.relative_to(ROOT)
    if name.suffix == ".png":
        write(name, target.read_bytes())
        return link[0]
    listing = f'---\nsearch: {{ exclude: true }}\n---\n# {name}\n\n````{name.suffix[1:]}\n--8<-- "{name}"\n````\n'
    write(Path(f"{name}.md"), listing.encode())
    return f"{link[0]}.md"


def main() -> None:
    shutil.rmtree(PAGES, ignore_errors=True)
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        write(page.relative_to(ROOT), LINK.sub(partial(on_site, page), page.read_text(encoding="utf-8")).encode())
    shutil.copy(ROOT / "docs" / "site.css", PAGES)


if __name__ == "__main__":
    main()
