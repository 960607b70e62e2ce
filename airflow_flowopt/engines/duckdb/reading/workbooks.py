"""A workbook's sheet as a CSV file, so that titles, footers and types are found in one way."""

from __future__ import annotations

import re
import warnings
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

from airflow_flowopt.engines.duckdb.excel import require_openpyxl, unescaped
from airflow_flowopt.engines.duckdb.reading.sources import Cells, Source
from airflow_flowopt.model.errors import FlowError, suggest
from airflow_flowopt.model.files import ReadOptions

_LINE_END = re.compile(r"\r\n?|\n")


def as_csv(
    sources: Sequence[Source], options: ReadOptions, scratch: Path
) -> tuple[list[Source], ReadOptions]:
    require_openpyxl()
    # A cell's number is never in doubt, so it is written in the way that it will be read.
    decimal = options.decimal or ("," if options.thousands == "." else None)
    options = replace(options, delimiter=",", quote='"', decimal=decimal)
    return [_Sheet(source, options).saved(scratch) for source in sources], options


@contextmanager
def _opened(source: Source, *, values: bool) -> Iterator[Any]:
    from openpyxl import load_workbook

    try:
        with (
            warnings.catch_warnings(action="ignore"),  # Of styles and charts that it passes over.
            open(source.path, "rb") as file,
            closing(load_workbook(file, read_only=True, data_only=values)) as book,
        ):
            for sheet in book.worksheets:
                # Some programs state too few rows.
                sheet.reset_dimensions()
            yield book
    except FlowError:
        raise
    except Exception as error:  # A damaged part can raise nearly anything.
        raise FlowError(
            f"Cannot read '{source.name}' as an xlsx workbook: {error}. It may be damaged, "
            "protected by a password, or in another format."
        ) from None


@dataclass
class _Sheet:
    source: Source
    options: ReadOptions
    texts: dict[int, array[int]] = field(default_factory=dict)
    """For each column, the rows in which it holds text."""
    errors: dict[int, str] = field(default_factory=dict)
    valueless: set[tuple[int, int]] = field(default_factory=set)

    def saved(self, scratch: Path) -> Source:
        with _opened(self.source, values=True) as book:
            sheet = self._chosen(book)
            rows = [self._row(number, cells) for number, cells in enumerate(sheet.rows, 1)]
        if self.valueless:
            self._refuse_formulas(sheet.title)
        left = min((start for start, end, _ in rows if end), default=0)
        right = max((end for _, end, _ in rows), default=0)
        while rows and not rows[-1][1]:
            rows.pop()
        copy, lines, line = self.source.copy_in(scratch), array("L"), 1
        with open(copy.path, "w", encoding="utf-8", newline="") as target:
            for start, end, text in rows:
                if not end:
                    start, end = left, left + 1 if self.options.keep_blank_rows else right
                target.write(f"{',' * (start - left)}{text}{',' * (right - end)}\n")
                lines.append(line)
                line += 1 + len(_LINE_END.findall(text))
        footer = [n for n, row in enumerate(rows, 1) if row[1]][::-1][
            : self.options.skip_footer or 0
        ]
        last_texts = {}
        for column, numbers in self.texts.items():
            if count := bisect_right(numbers, min(footer, default=len(rows) + 1) - 1):
                last_texts[column - left] = lines[numbers[count - 1] - 1]
        return replace(copy, format="csv", cells=Cells(lines, last_texts, self.errors))

    def _chosen(self, book: Any) -> Any:
        wanted, sheets = self.options.sheet, book.worksheets
        names = [sheet.title for sheet in sheets]
        if wanted is None:
            shown = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
            filled = [s for s in shown if any(v is not None for row in s.values for v in row)]
            if len(filled) > 1:
                choices = " or ".join(f"sheet={sheet.title!r}" for sheet in filled)
                raise FlowError(f"'{self.source.name}' has several sheets. Pass {choices}.")
            return (filled or shown or sheets)[0]
        for position, sheet in enumerate(sheets, 1):
            if sheet.title.strip().lower() == str(wanted).strip().lower():
                if isinstance(wanted, int) and wanted != position and wanted <= len(sheets):
                    raise FlowError(
                        f"In '{self.source.name}', sheet={wanted} could be a name or a position. "
                        f"Pass sheet={sheet.title!r} or sheet={names[wanted - 1]!r}."
                    )
                return sheet
        if isinstance(wanted, int) and wanted <= len(sheets):
            return sheets[wanted - 1]
        raise FlowError(
            f"'{self.source.name}' has no sheet {wanted!r}.{suggest(str(wanted), names)}"
        )

    def _row(self, number: int, cells: Sequence[Any]) -> tuple[int, int, str]:
        """The columns that it spans, and their text."""
        texts = [self._cell(number, column, cell) for column, cell in enumerate(cells)]
        filled = [column for column, text in enumerate(texts) if text]
        start, end = (filled[0], filled[-1] + 1) if filled else (0, 0)
        return start, end, ",".join(texts[start:end])

    def _cell(self, row: int, column: int, cell: Any) -> str:
        value = cell.value
        if value is None or value == "":
            if cell.data_type == "n" and hasattr(cell, "row"):
                self.valueless.add((row, column))
            return ""
        if isinstance(value, str):
            text = unescaped(value)
            if text.strip() in self.options.null:
                return ""
            if cell.data_type == "e" and self.options.on_error == "fail":
                raise FlowError(
                    f"In '{self.source.name}', cell {cell.coordinate} holds the error {text}. "
                    f"Correct it, or pass null=[{text!r}]."
                )
            if cell.data_type == "e":
                self.errors.setdefault(row, f"cell {cell.coordinate} holds the error {text}")
            elif text.strip():
                self.texts.setdefault(column, array("L")).append(row)
        else:
            text = _spelled(value, cell.number_format or "", self.options.decimal or ".")
        return '"' + text.replace('"', '""') + '"'

    def _refuse_formulas(self, title: str) -> None:
        """A program can write a formula without its result, which would pass for an empty cell."""
        with _opened(self.source, values=False) as book:
            for row, cells in enumerate(book[title].rows, 1):
                for column, cell in enumerate(cells):
                    if cell.data_type == "f" and (row, column) in self.valueless:
                        raise FlowError(
                            f"In '{self.source.name}', the formula in cell {cell.coordinate} has "
                            "no result yet. Open the file in a spreadsheet program, and save it."
                        )


def _spelled(value: object, number_format: str, decimal: str) -> str:
    match value:
        case bool():
            return str(value).lower()
        case datetime() if value.time() == time() and "h" not in number_format.lower():
            return value.date().isoformat()
        case date() | time():
            return value.isoformat()
        case timedelta():
            minutes, seconds = divmod(abs(value.total_seconds()), 60)
            clock = f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
            return "-" * (value < timedelta()) + clock.removesuffix(".000")
        case int() if re.fullmatch("00+", number_format):  # A code that is shown with its zeros.
            return f"{value:0{len(number_format)}}"
    return repr(value).replace(".", decimal)
