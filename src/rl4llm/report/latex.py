"""A document as a LaTeX file that compiles as it is, with booktabs tables to copy. Figures are left out."""

import re
import textwrap
from collections.abc import Sequence

from pylatexenc.latexencode import unicode_to_latex

from rl4llm.report.document import (
    Block,
    Bullets,
    Code,
    Document,
    Heading,
    Paragraph,
    Table,
    printable,
    unfolded,
)
from rl4llm.report.terminal import column_widths, pieces

_PREAMBLE = r"""\documentclass{article}
\usepackage[a4paper,landscape,margin=2cm]{geometry}
\usepackage[T1]{fontenc}
\usepackage{lmodern,textcomp,amsmath,amssymb,array,booktabs,longtable}
\setlength{\parindent}{0pt}
\setlength{\parskip}{1ex}
\raggedright"""
# In characters: a table's width on the page, a cell's padding, and a line of code.
_WIDTH, _PADDING, _CODE = 145, 3, 130
# A longer table may run over several pages.
_ROWS_ON_A_PAGE = 24
# Our own symbols that pylatexenc does not know.
_SYMBOLS = {
    "‖": r"\ensuremath{\|}", "ℓ": r"\ensuremath{\ell}", "−": r"\ensuremath{-}", "²": r"\textsuperscript{2}",
    "⟨": r"\ensuremath{\langle}", "⟩": r"\ensuremath{\rangle}", "r̄": r"\ensuremath{\bar r}",
    "√": r"\ensuremath{\surd}", "₁": r"\textsubscript{1}", "₂": r"\textsubscript{2}",
    "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}", "--": "-{}-", '"': r"\textquotedbl{}",
}  # fmt: skip
# What the preamble's fonts have. Any other character is written as its code point.
_PRINTABLE = re.compile("[ -~¡-ćČ-ĥĨ-ĳĹ-ľŁ-ňŌ-ťŨ-žΑ-Ωα-ω–—‘’“”…←→∇∑∞≈≠≤≥]")
_PIECE = re.compile("|".join([*map(re.escape, _SYMBOLS), "."]))


def to_latex(document: Document, version: int) -> str:
    """`version` is that of the result's stored format."""
    body = [rf"\section*{{{literal(document.title)}}}", *map(_block, unfolded(document.blocks))]
    parts = [f"% rl4llm format {version}\n{_PREAMBLE}", r"\begin{document}", *body, r"\end{document}"]
    return "\n\n".join(filter(None, parts)) + "\n"


def literal(text: str) -> str:
    """LaTeX that prints `text`, with nothing in it taken for a command."""
    return _PIECE.sub(lambda found: _character(found[0]), printable(text))


def _character(text: str) -> str:
    if text in _SYMBOLS:
        return _SYMBOLS[text]
    if not _PRINTABLE.fullmatch(text):
        return f"{{[U+{ord(text):04X}]}}"
    return unicode_to_latex(text, unknown_char_policy="unihex", unknown_char_warning=False)


def _block(block: Block) -> str:
    match block:
        case Heading(text, level):
            return rf"\{'sub' * level}section*{{{literal(text)}}}"
        case Paragraph(text, tone):
            return literal(text) if tone in ("", "quiet") else rf"\textbf{{{literal(text)}}}"
        case Bullets(items) if items:
            return "\n".join(
                [r"\begin{itemize}", *(rf"\item {literal(item)}" for item in items), r"\end{itemize}"]
            )
        case Code(text):
            # Not verbatim, which the text itself could end.
            lines = [part for line in text.split("\n") for part in textwrap.wrap(line, _CODE) or [""]]
            boxes = (rf"\mbox{{{literal(line).replace(' ', '~')}}}" for line in lines)
            return r"{\ttfamily\small " + "\\\\\n".join(boxes) + r"\par}"
        case Table():
            return "\n\n".join(map(_table, pieces(block, _WIDTH, _PADDING)))
    return ""


def _table(table: Table) -> str:
    widths = column_widths(table, _WIDTH, _PADDING)
    wraps = [any(len(row[index]) > width for row in table.rows) for index, width in enumerate(widths)]
    columns = "".join(
        rf">{{\raggedright\arraybackslash}}p{{{width / 2:g}em}}" if wraps[index]
        else "l" if index in table.text_columns
        else "r"
        for index, width in enumerate(widths)
    )  # fmt: skip
    header = [
        _stacked(textwrap.wrap(printable(title), width), "l" if index in table.text_columns else "r")
        for index, (title, width) in enumerate(zip(table.header, widths, strict=True))
    ]
    lines_long = sum(
        max(-(-len(cell) // width) for cell, width in zip(row, widths, strict=True)) for row in table.rows
    )
    kind = "tabular" if lines_long <= _ROWS_ON_A_PAGE else "longtable"
    return "\n".join(
        [
            rf"{{\small\begin{{{kind}}}{{{columns}}}",
            r"\toprule",
            _line(header),
            r"\midrule" if kind == "tabular" else r"\midrule\endhead",
            *(_line([literal(cell) for cell in row]) for row in table.rows),
            r"\bottomrule",
            rf"\end{{{kind}}}}}",
        ]
    )


def _stacked(lines: Sequence[str], side: str) -> str:
    text = r" \\ ".join(map(literal, lines))
    return text if len(lines) < 2 else rf"\shortstack[{side}]{{{text}}}"


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
