"""Turns the author's query into a tree, and parts of that into SQL with the author's templates."""

import re

from airflow_flowopt.model.query_trees import Parser, Tree, expression, faithful_tree
from airflow_flowopt.model.templates import JINJA, fill

_MARK = "flowopt template"
_MARKED = re.compile(rf"'{_MARK} (\d+)'")
_QUOTE = re.compile(rf"({JINJA.pattern})|'", re.DOTALL)


class Unsplittable(Exception):
    """Its text is what the query has that cannot be split, such as "a lambda"."""


class Syntax:
    def __init__(self, parser: Parser) -> None:
        self.parser = parser
        self._templates: dict[str, int] = {}
        self._select = self.query("SELECT * FROM t")

    def query(self, sql: str) -> Tree:
        def quoted(content: str) -> str:
            doubled = _QUOTE.sub(lambda match: match[1] or "''", content)
            return self._mark(f"'{doubled}'")

        if (tree := faithful_tree(self.parser, fill(sql, quoted, self._mark))) is None:
            raise Unsplittable("syntax that cannot be taken apart")
        return tree

    def expression(self, pattern: str, **values: Tree) -> Tree:
        return expression(self.parser, pattern, **values)

    def all_of(self, table: Tree) -> Tree:
        return {**self._select, "from_table": table}

    def query_text(self, query: Tree) -> str:
        templates = list(self._templates)
        text = _MARKED.sub(lambda mark: templates[int(mark[1])], self.parser.text(query) or _MARK)
        if _MARK in text:
            raise Unsplittable("syntax that cannot be taken apart")
        return text

    def text(self, value: Tree) -> str:
        query = self.query_text({**self._select, "select_list": [value]})
        return query.removeprefix("SELECT ").removesuffix(" FROM t")

    def _mark(self, template: str) -> str:
        return f"'{_MARK} {self._templates.setdefault(template, len(self._templates))}'"
