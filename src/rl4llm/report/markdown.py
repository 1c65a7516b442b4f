"""A document as GitHub-flavoured Markdown, for an issue or a pull request. Figures are left out."""

import html
import re

from rl4llm.report.document import (
    Block,
    Bullets,
    Code,
    Document,
    Heading,
    Paragraph,
    Table,
    printable,
    printable_lines,
    unfolded,
)

# An underscore inside a word is never emphasis, so names such as useful_snr stay readable.
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_STARTS_A_LIST = re.compile(r"^(\d*)([-+.)=])(?=[-=\s]|$)")


def to_markdown(document: Document, version: int) -> str:
    """`version` is that of the result's stored format."""
    parts = [f"# {literal(document.title)}", *map(_block, unfolded(document.blocks))]
    return "\n\n".join(filter(None, [*parts, f"<!-- rl4llm format {version} -->"])) + "\n"


def literal(text: str) -> str:
    """One line that shows as `text`, with nothing in it taken for markup."""
    return html.escape(_MARKUP.sub(r"\\\g<0>", printable(text).strip()), quote=False)


def _sentence(text: str) -> str:
    return _STARTS_A_LIST.sub(r"\1\\\2", literal(text))


def _block(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * (level + 1)} {literal(text)}"
        case Paragraph(text, tone):
            return _sentence(text) if tone in ("", "quiet") else f"**{literal(text)}**"
        case Bullets(items):
            return "\n".join(f"- {_sentence(item)}" for item in items)
        case Code(text):
            text = printable_lines(text)
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return f"{fence}text\n{text}\n{fence}"
        case Table(header, rows, text_columns):
            sides = [":--" if index in text_columns else "--:" for index in range(len(header))]
            lines = [map(literal, header), sides, *(map(literal, row) for row in rows)]
            return "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return ""
