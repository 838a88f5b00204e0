"""Markdown on a terminal, as it streams.

Text is written as it comes. When its line ends, that line is erased and written again with its styles, and a table when
its last row ends. So a round costs one small write, and nothing that has scrolled away is ever redrawn.

rich's own Markdown renders whole documents, and drops what looks like HTML, such as the `<int>` of a C++ type.
"""

import re
from contextlib import suppress

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, String, is_token_subtype
from pygments.util import ClassNotFound
from rich import box
from rich.cells import get_character_cell_size
from rich.console import Console, RenderableType
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from draftwood.cli.terminal import without_controls

_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_FENCE = re.compile(r"[\s>]*(?:(?:[-*+]|\d+[.)]) +)?(`{3,}|~{3,})\s*([^`\s]*)[^`]*")
_INDENTED_CODE = re.compile(r"( {4}|\t)(?!\s*([-*+]|\d+[.)]) )")
_RULE = re.compile(r"\s*([-*_])(\s*\1){2,}\s*")
_LINE = re.compile(r"(?P<quotes>(?:> ?)*)(?P<indent>\s*)(?:(?P<heading>#{1,6} +)|(?P<bullet>[-*+] +))?(?P<rest>.*)")
_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "code_inline": "cyan", "link": "underline"}
_THEME = Syntax.get_theme("ansi_dark")  # the terminal's own colours, which suit a light background too
_LONGEST_STYLED = 4000  # characters; a lexer can be very slow on more


class MarkdownStream:
    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self._unstyled = ""  # on the screen as it came: the rows of a table so far, and then the open line
        self._rows = self._column = 0  # where the cursor is, from the start of that
        self._in_reasoning = False
        self._code: _CodeBlock | None = None

    def write_reasoning(self, text: str) -> None:
        if text := without_controls(text):
            if not self._in_reasoning:
                self.close()
            self._in_reasoning = True
            self._console.out(text, style="dim", end="")

    def write(self, text: str) -> None:
        if text and self._in_reasoning:
            self._in_reasoning = False
            self._console.out("\n")
        *whole_lines, rest = without_controls(text).split("\n")
        for line in whole_lines:
            self._write_unstyled(line)
            if not self._code and self._unstyled.rpartition("\n")[2].lstrip().startswith("|"):
                self._write_unstyled("\n")
            else:
                self._restyle()
        self._write_unstyled(rest)
        self._console.file.flush()

    def close(self) -> None:
        if self._in_reasoning:
            self._console.out("")
        elif self._unstyled:
            self._unstyled = self._unstyled.removesuffix("\n")
            self._restyle()

    def _write_unstyled(self, text: str) -> None:
        """It breaks the rows itself, so that it knows how many there are to erase."""
        width, shown = self._console.width, []
        for character in text.replace("\t", "    "):
            size = get_character_cell_size(character)
            if character == "\n" or self._column + size >= width:
                shown.append("\n")
                self._rows, self._column = self._rows + 1, 0
            if character != "\n":
                shown.append(character)
                self._column += size
        self._unstyled += text
        self._console.file.write("".join(shown))

    def _restyle(self) -> None:
        console = self._console
        *table, line = self._unstyled.split("\n")
        if not self._code and line.lstrip().startswith("|"):
            table, lines = [*table, line], []
        else:
            lines = [line]
        is_code = self._code is not None
        try:
            styled = [*self._table(table), *map(self._line, lines)]
        except RecursionError:  # from hundreds of nested marks
            styled = [Text(self._unstyled)]
        rows, self._unstyled, self._rows, self._column = self._rows, "", 0, 0
        if rows >= console.height or console.is_dumb_terminal or console.legacy_windows:  # the cursor cannot go back
            console.out("")
            return
        console.file.write("\r" + f"\x1b[{rows}A" * bool(rows) + "\x1b[J")
        for each in styled:
            console.print(each, soft_wrap=is_code)  # code is not broken, so that it can be copied

    def _line(self, line: str) -> Text:
        fence = _FENCE.fullmatch(line)
        if self._code and not (fence and fence[1].startswith(self._code.fence) and not fence[2]):
            return self._code.highlighted(line)
        if fence:
            self._code = None if self._code else _CodeBlock(fence[1], fence[2])
            return Text(line, "dim")
        if len(line) > _LONGEST_STYLED or _INDENTED_CODE.match(line) or not (parts := _LINE.fullmatch(line)):
            return Text(line)
        if _RULE.fullmatch(line):
            return Text("\u2500" * min(40, self._console.width - 1), "dim")
        text = _inline(SyntaxTreeNode(_PARSER.parseInline(parts["rest"])))
        if parts["heading"]:
            text.stylize("bold underline" if parts["heading"].count("#") < 3 else "bold")
        quotes = "\u2502 " * parts["quotes"].count(">")
        return Text.assemble((quotes, "dim"), parts["indent"], "\u2022 " * bool(parts["bullet"]), text)

    def _table(self, lines: list[str]) -> list[RenderableType]:
        """Markdown drops the cells that a row has too many of, so such a table stays as it is written."""
        is_even = len({len(re.findall(r"(?<!\\)\|", line.strip().removesuffix("|"))) for line in lines}) == 1
        blocks = SyntaxTreeNode(_PARSER.parse("\n".join(map(str.strip, lines)))).children if is_even else []
        if [block.type for block in blocks] != ["table"]:
            return list(map(self._line, lines))
        heading, *rows = (list(map(_inline, row.children)) for row in blocks[0].walk() if row.type == "tr")
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for cell in heading:
            table.add_column(cell, overflow="fold")
        for row in rows:
            table.add_row(*row)
        return [table]


def _inline(node: SyntaxTreeNode) -> Text:
    text = Text.assemble(*map(_inline, node.children))
    if node.type in ("text", "code_inline"):
        text.append(without_controls(node.content))  # an entity can stand for one
    if node.type in _STYLES:
        text.stylize(_STYLES[node.type])
    if node.type in ("link", "image") and (url := node.attrs.get("href") or node.attrs.get("src")) != text.plain:
        text.append(f" ({url})" * bool(url), "dim")
    return text


class _CodeBlock:
    def __init__(self, fence: str, language: str) -> None:
        self.fence = fence
        self._lexer: Lexer | None = None
        with suppress(ClassNotFound):
            self._lexer = get_lexer_by_name(language, stripnl=False) if language else None
        self._open = ""  # the lines since a string or a comment began that has not ended

    def highlighted(self, line: str) -> Text:
        source, text = f"{self._open}{line}\n", Text()
        self._open = ""
        if not self._lexer or len(source) > _LONGEST_STYLED:
            return Text(line)
        tokens = list(self._lexer.get_tokens(source))
        for kind, piece in tokens:
            text.append(piece, _THEME.get_style_for_token(kind))
        if text.plain != source:  # some lexers drop what they do not expect
            return Text(line)
        if any(is_token_subtype(tokens[-1][0], kind) for kind in (String, Comment.Multiline)):
            self._open = source
        return text[len(source) - len(line) - 1 : len(source) - 1]
