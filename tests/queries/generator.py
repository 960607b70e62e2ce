"""Seeded random queries over the oracle's tables, each with one right answer."""

import random

_TABLES = {
    "t": {"id": "int", "k": "int", "x": "int", "z": "int", "s": "text", "ok": "bool"},
    "u": {"id": "int", "k": "int"},
    "v": {"k": "int", "name": "text"},
}
_FORMS = {
    "int": [
        "({int} + {int})",
        "twice({int})",
        "twice({int})",
        "coalesce({int}, {int})",
        "(CASE WHEN {bool} THEN {int} ELSE {int} END)",
        "(CASE {int} WHEN 1 THEN {int} WHEN 2 THEN {int} END)",
        "if({bool}, {int}, {int})",
        "length({text})",
        "try_cast({text} AS INT)",
        "({int} % 3)",
    ],
    "text": ["tag({text}, {int})", "upper({text})", "coalesce({text}, {text})", "({int})::TEXT"],
    "bool": [
        "({int} > {int})",
        "({int} = {int})",
        "({int} <> {int})",
        "({int} IS NULL)",
        "({int} IN (1, 2, 6))",
        "({int} BETWEEN 0 AND {int})",
        "({text} LIKE '%b%')",
        "({bool} AND {bool})",
        "({bool} OR {bool})",
        "(NOT {bool})",
    ],
}
_CONSTANTS = {"int": ["0", "1", "2", "3"], "text": ["'b'", "'7'"], "bool": ["true"]}
_MEASURES = ["count(*)", "count(DISTINCT {int})", "max({int})", "min({int}) FILTER ({bool})"]
_WINDOWS = ["rank() OVER (ORDER BY {int})", "count(*) OVER (PARTITION BY {int})"]
_JOINS = ["", "", "LEFT", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI"]
# Aliases are often the names of columns too, which tests which of the two a name is taken for.
_ALIASES = ["a", "b", "c", "k", "x"]


def random_query(seed):
    """A query, and whether it defines the order of its rows. DuckDB may refuse it."""
    generator = _Generator(random.Random(seed))
    ctes = []
    for name in ["c1", "c2"][: generator.pick([0, 0, 1, 2])]:
        query, generator.tables[name] = generator.query(1)
        ctes.append(f"{name} AS ({query})")
    query, _ = generator.query(2)
    is_ordered = generator.is_ordered
    return (f"WITH {', '.join(ctes)} {query}" if ctes else query), is_ordered


class _Generator:
    def __init__(self, chance):
        self.pick, self.sample, self.random = chance.choice, chance.sample, chance.random
        self.tables, self.is_ordered = dict(_TABLES), False

    def value(self, kind, scope, depth=2):
        columns = [name for name, its in scope.items() if its == kind]
        if depth and (self.random() < 0.5 or (kind == "bool" and depth == 2) or not columns):
            return self.filled(self.pick(_FORMS[kind]), scope, depth - 1)
        return self.pick(columns if columns and self.random() < 0.85 else _CONSTANTS[kind])

    def filled(self, form, scope, depth=1):
        first, *rest = form.split("{")
        parts = (part.split("}") for part in rest)
        return first + "".join(self.value(kind, scope, depth) + after for kind, after in parts)

    def condition(self, scope):
        parts = [self.value("bool", scope) for _ in range(self.pick([1, 1, 2, 3]))]
        if self.random() < 0.1:
            value = self.value("int", scope, 0)
            parts.append(f"{value} <> 0 AND share({value}) > 2")
        if self.random() < 0.05:
            parts.append(f"{self.value('int', scope, 0)} IN (SELECT k FROM u)")
        return " AND ".join(parts)

    def table(self, alias, depth):
        if depth and self.random() < 0.3:
            query, columns = self.query(depth - 1)
            text = f"({query})"
        else:
            text = self.pick(["t", *self.tables, *list(self.tables)[3:]])
            columns = self.tables[text]
        return f"{text} AS {alias}", {f"{alias}.{name}": kind for name, kind in columns.items()}

    def source(self, depth):
        text, scope = self.table("p", depth)
        shared = {}
        for alias in ["q", "r"][: self.pick([0, 0, 1, 1, 2])]:
            other, theirs = self.table(alias, depth)
            how, form = self.pick(_JOINS), self.random()
            on = f"ON {self.value('int', scope, 1)} = {self.value('int', theirs, 1)}"
            if form < 0.25 and "p.k" in scope and f"{alias}.k" in theirs:
                on, shared = "USING (k)", {"k": scope["p.k"]}
            elif form < 0.5:
                on += f" AND {self.value('bool', self.pick([scope, theirs, scope | theirs]))}"
            elif form < 0.55:
                on = f"ON {self.value('bool', scope | theirs)}"
            text += f" {how} JOIN {other} {on}"
            scope = scope if how in ("SEMI", "ANTI") else scope | theirs
        names = [name.partition(".")[2] for name in scope]
        plain = {
            n: kind for n, kind in zip(names, scope.values(), strict=True) if names.count(n) == 1
        }
        return text, scope | plain | shared

    def select(self, kinds, depth):
        source, scope = self.source(depth)
        names = self.sample(_ALIASES, len(kinds))
        values = [self.value(kind, scope) for kind in kinds]
        clauses = f" WHERE {self.condition(scope)}" if self.random() < 0.6 else ""
        if (form := self.random()) < 0.25:
            values[0] = self.filled(self.pick(_MEASURES), scope) + self.pick(["", " + 1"])
            if values[1:]:
                numbers = [str(n + 2) for n in range(len(values) - 1)]
                clauses += (
                    f" GROUP BY {', '.join(self.pick([values[1:], names[1:], numbers, ['ALL']]))}"
                )
            if self.random() < 0.4:
                clauses += f" HAVING {self.pick([names[0], 'count(*)', 'twice(count(*))'])} > 1"
        elif form < 0.35:
            values[0] = self.filled(self.pick(_WINDOWS), scope)
            clauses += self.pick(["", f" QUALIFY {names[0]} < 3"])
        elif form < 0.45:
            values[-1] = self.value(kinds[-1], scope | {names[0]: "int"} if values[1:] else scope)
        items = ", ".join(f"{value} AS {name}" for value, name in zip(values, names, strict=True))
        distinct = "DISTINCT " if self.random() < 0.15 else ""
        return f"SELECT {distinct}{items} FROM {source}{clauses}", names

    def query(self, depth):
        if depth == 2 and self.random() < 0.15:
            source, scope = self.source(depth)
            self.is_ordered = False
            return (
                f"SELECT {self.pick(['*', 'p.*'])} FROM {source} WHERE {self.condition(scope)}",
                {},
            )
        kinds = [
            "int",
            *(self.pick(["int", "int", "text", "bool"]) for _ in range(self.pick([0, 1, 2]))),
        ]
        query, names = self.select(kinds, depth)
        if self.random() < 0.15:
            other, _ = self.select(kinds, max(depth - 1, 0))
            query += f" {self.pick(['UNION ALL', 'UNION ALL', 'UNION', 'EXCEPT'])} {other}"
        self.is_ordered = self.random() < 0.3
        if self.is_ordered:
            ways = ["", " DESC", " NULLS FIRST"]
            keys = [self.pick([name, str(n)]) + self.pick(ways) for n, name in enumerate(names, 1)]
            query += f" ORDER BY {self.pick(['ALL', ', '.join(self.sample(keys, len(keys)))])}"
            query += self.pick(["", " LIMIT 3"])
        return query, dict(zip(names, kinds, strict=True))
