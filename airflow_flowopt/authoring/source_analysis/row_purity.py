"""Whether a row function computes from its arguments and constants alone."""

import ast
import builtins
import math

from airflow_flowopt.authoring.source_analysis.source import Source, Unsure, is_immutable, words

_BUILTINS = words(
    "abs all any bool chr dict divmod enumerate float int isinstance len list max min ord pow "
    "range reversed round sorted str sum tuple zip ArithmeticError KeyError TypeError ValueError"
)
_LIBRARY = (
    words(" ".join(dir(math)), "math.")
    | words("findall fullmatch match search split sub I IGNORECASE", "re.")
    | words("dumps loads", "json.")
)
# Of text, mappings, patterns and dates. None changes its object or reads a clock or time zone.
_ATTRIBUTES = words(" ".join(name for name in dir(str) if not name.startswith("_"))) | words(
    "get items keys values decode findall fullmatch group groups match search sub "
    "date day days hour isoformat minute month total_seconds weekday year"
)
_PLAIN_SYNTAX = (
    *(ast.Return, ast.Assign, ast.If, ast.For, ast.Raise, ast.Try, ast.ExceptHandler, ast.Pass),
    *(ast.Constant, ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.NamedExpr),
    *(ast.Call, ast.keyword, ast.JoinedStr, ast.FormattedValue, ast.Slice, ast.AugAssign),
    *(ast.Tuple, ast.List, ast.Dict, ast.ListComp, ast.GeneratorExp, ast.comprehension),
    *(ast.operator, ast.boolop, ast.unaryop, ast.cmpop, ast.expr_context),
)


def require_pure(source: Source) -> None:
    """Raises `Unsure` unless every part of the function is known to be harmless."""
    pending: list[ast.AST] = [*source.body]
    while pending:
        node = pending.pop()
        if (name := source.library_name(node)) in _LIBRARY:
            continue
        if name or not _is_harmless(node, source):
            raise Unsure
        pending.extend(ast.iter_child_nodes(node))


def _is_harmless(node: ast.AST, source: Source) -> bool:
    match node:
        case ast.Call(ast.Name(name)) if name in source.locals:
            return False
        case ast.Name(name) if name not in source.locals:
            value = source.outer(name)
            return is_immutable(value) or (name in _BUILTINS and value is getattr(builtins, name))
        case ast.Name() | ast.Subscript(ctx=ast.Load()):
            return True
        case ast.Attribute(attr=attribute, ctx=ast.Load()):
            return attribute in _ATTRIBUTES
    return isinstance(node, _PLAIN_SYNTAX)
