import re
from typing import Any

import dnnlx

project, release = "dnnlx", dnnlx.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
html_theme, html_show_copyright = "furo", False
default_role = "literal"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"


def escape_stars(app: Any, what: str, name: str, thing: Any, options: Any, lines: list[str]) -> None:
    """In a docstring's prose, the star of a shape such as (N, C, *spatial) starts no emphasis."""
    code_or_star = re.compile(r"(^ *>>>.*|`[^`]*`)|\*(?=\w)")
    lines[:] = [code_or_star.sub(lambda found: found[1] or r"\*", line) for line in lines]


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", escape_stars)
