"""Build steps for the manual: the notebooks become pages, and LaTeX becomes MathML.

Browsers draw MathML themselves, so the site needs no script and no network.
"""

import html
import re
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
MATH = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.S)


def on_files(files: Files, config: Any) -> Files:
    """Add each notebook as a tutorial, with the outputs that are stored in it."""
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        names = {"output_files_dir": path.stem}
        text, resources = MarkdownExporter().from_filename(str(path), resources=names)
        for name, content in {f"{path.stem}.md": text, **resources["outputs"]}.items():
            files.append(File.generated(config, f"tutorials/{name}", content=content))
    return files


def on_page_content(content: str, **_: Any) -> str:
    """Typeset the equations that the arithmatex extension has marked."""

    def typeset(match: re.Match[str]) -> str:
        return convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")

    return MATH.sub(typeset, content)
