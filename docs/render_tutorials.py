"""Run the scripts in tutorials/, and write each to docs/tutorials/ as a page with its outputs and plots."""

import argparse
import base64
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import jupytext
from nbclient import NotebookClient
from nbformat import NotebookNode

PAGES = Path(__file__).resolve().parent / "tutorials"
SCRIPTS = PAGES.parent.parent / "tutorials"
NOTE = (
    '*Generated from [tutorials/{name}.py](../../tutorials/{name}.py). After `pip install ".[tutorials]"`, run it with '
    "`python`, or make it a notebook with `jupytext --to ipynb`.*"
)


def execute(name: str) -> NotebookNode:
    notebook = jupytext.read(SCRIPTS / f"{name}.py")
    # One thread, so that the figures do not depend on the cores. Only the inline backend captures plots.
    env = os.environ | {"OMP_NUM_THREADS": "1", "MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    with TemporaryDirectory() as folder:
        return NotebookClient(notebook, kernel_name="python3", coalesce_streams=True).execute(cwd=folder, env=env)


def write(name: str, notebook: NotebookNode) -> None:
    """Keeps what a cell prints to stdout, and its plots. A cell that plots needs `alt="..."` on its `# %%` line."""
    blocks: list[str] = []
    pictures: dict[str, bytes] = {}
    for cell in notebook.cells:
        blocks.append(cell.source if cell.cell_type == "markdown" else f"```python\n{cell.source}\n```")
        for output in cell.get("outputs", []):
            if output.get("name") == "stdout":
                blocks.append(f"```text\n{output.text.rstrip()}\n```")
            elif "image/png" in output.get("data", {}):
                file = f"{name}-{len(pictures) + 1}.png"
                pictures[file] = base64.b64decode(output.data["image/png"])
                blocks.append(f"![{cell.metadata['alt']}]({file})")
    blocks.insert(1, NOTE.format(name=name))

    PAGES.mkdir(exist_ok=True)
    for old in PAGES.glob(f"{name}-*.png"):
        old.unlink()
    for file, picture in pictures.items():
        (PAGES / file).write_bytes(picture)
    (PAGES / f"{name}.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def main() -> None:
    known = sorted(script.stem for script in SCRIPTS.glob("*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=known, help=f"any of {', '.join(known)} (default: all)")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no tutorial {unknown[0]!r}. Choose from {', '.join(known)}")
    for name in names:
        write(name, execute(name))
        print(f"Wrote docs/tutorials/{name}.md")


if __name__ == "__main__":
    main()
