"""Brings into the site the files outside docs/ that pages link to, so that one link serves GitHub and the site."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
PAGES_OUTSIDE = {
    ROOT / "README.md": "index.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
    ROOT / "CHANGELOG.md": "changelog.md",
}
# Code matches too, and first, so that `layers[0](x)` is not taken for a link.
CODE_OR_LINK = re.compile(r"(`+).*?\1|(?<=\]\()(?!\w+:)(?P<link>[^)#\s]+)(?=[)#])", re.DOTALL)


def on_config(config: MkDocsConfig) -> None:
    """Every script's results are in the navigation, and the reference shows only the members that api.md promises."""
    (section,) = (entry["Results"] for entry in config.nav or () if "Results" in entry)
    section.insert(
        1, {"By script": [{page.stem: f"results/{page.name}"} for page in sorted(DOCS.glob("results/*.md"))]}
    )
    code = re.findall(r"```.*?```|`.*?`", (DOCS / "api.md").read_text(encoding="utf-8"), flags=re.DOTALL)
    names = sorted(set(re.findall(r"(\w+)[(`]", " ".join(code))))
    config.plugins["mkdocstrings"].config.handlers["python"]["options"]["filters"] = [f"^({'|'.join(names)})$"]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = [*PAGES_OUTSIDE, *DOCS.rglob("*.md")]
    found = ((page, each) for page in pages for each in CODE_OR_LINK.finditer(page.read_text(encoding="utf-8")))
    links = ((page, each["link"]) for page, each in found if each["link"])
    for path in sorted({*PAGES_OUTSIDE, *(_target(page, link) for page, link in links)}):
        if path.is_file() and not path.is_relative_to(DOCS):
            if path.suffix in (".md", ".png"):
                files.append(File.generated(config, _address(path), abs_src_path=str(path)))
            else:
                files.append(File.generated(config, _address(path), content=_listing(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.abs_src_path is None:
        return markdown
    source, folder = Path(page.file.abs_src_path), Path(page.file.src_uri).parent

    def on_site(found: re.Match[str]) -> str:
        if not found["link"]:
            return found[0]
        return Path(os.path.relpath(_address(_target(source, found["link"])), folder)).as_posix()

    return CODE_OR_LINK.sub(on_site, markdown)


def _target(page: Path, link: str) -> Path:
    return (page.parent / unquote(link)).resolve()


def _address(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    copy = f"repository/{path.relative_to(ROOT).as_posix()}"
    return PAGES_OUTSIDE.get(path, copy if path.suffix in (".md", ".png") else f"{copy}.md")


def _listing(path: Path) -> str:
    name, language = path.relative_to(ROOT).as_posix(), path.suffix.removeprefix(".") or "text"
    return f'---\nsearch: {{ exclude: true }}\n---\n# {name}\n\n````{language}\n--8<-- "{name}"\n````\n'
