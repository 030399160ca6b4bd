"""The manual's blocks of code."""

import pathlib

DOCS = pathlib.Path(__file__).parents[2] / "docs"


def block(page, words):
    """The first block of `page` that has `words`."""
    blocks = (DOCS / page).read_text().split("\n```")[1::2]
    return next(it for it in blocks if words in it).partition("\n")[2]
