"""Tells what raw SQL may do. It is a write unless it provably is something else.

Only the words outside quotes and comments count. Text that a server might split
differently from us, such as a backslash in a string, makes it a write.
"""

from __future__ import annotations

import enum
import re
from itertools import pairwise
from typing import NamedTuple

from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.db.raw import run_raw


class Kind(enum.IntEnum):
    """A string of several statements has the highest kind among them."""

    #: It ends a transaction or changes a setting, and reads no data.
    CONTROL = enum.auto()
    #: It begins a transaction, or says how the next one is to run.
    BEGIN = enum.auto()
    READ = enum.auto()
    WRITE = enum.auto()


class Traits(NamedTuple):
    kind: Kind
    #: Whether it may leave a change, a lock or a setting in its transaction.
    leaves_traces: bool = True
    #: The names that stand before a parenthesis, other than those in ``HARMLESS``.
    functions: frozenset[str] = frozenset()
    #: Whether it is a single statement that can share a string with others.
    is_plain: bool = False
    #: Whether it begins a transaction that it does not end.
    stays_open: bool = False


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


QUERIES = _words("SELECT WITH VALUES TABLE DECLARE")
CHANGE_NO_ROWS = _words("SHOW DESCRIBE PRAGMA VACUUM ATTACH DETACH LISTEN UNLISTEN")
BEGINS = _words("BEGIN START")
ENDS = _words("COMMIT END ROLLBACK ABORT")
#: All that may follow those. With another word, as in BEGIN NOT ATOMIC, it may write.
MODES = _words(
    "TRANSACTION WORK DEFERRED IMMEDIATE EXCLUSIVE ISOLATION LEVEL SERIALIZABLE"
    " REPEATABLE READ COMMITTED UNCOMMITTED WRITE ONLY NOT DEFERRABLE WITH CONSISTENT"
    " SNAPSHOT AND NO CHAIN ,"
)
#: Keywords and the commonest functions. The server is asked about any other name.
HARMLESS = _words(
    "SELECT FROM WHERE JOIN ON USING AND OR NOT IN EXISTS ANY ALL AS VALUES OVER FILTER"
    " UNION COPY CAST COALESCE NULLIF COUNT SUM MIN MAX AVG LOWER UPPER NOW VERSION"
    " CONVERT_TZ FOUND_ROWS ROW_COUNT LAST_INSERT_ID"
)

_STRING = r"'[^'\\]*'"
_NAME = r'"[^"\\]*"'
_BLOCK_COMMENT = r"/\*(?!M?!)(?:(?!/\*|\*/).)*\*/"
#: For each database, the patterns of its comments and of what it puts in quotes.
_SYNTAX = {
    "postgresql": (rf"{_BLOCK_COMMENT}|--[^\n\r]*", rf"{_STRING}|{_NAME}"),
    "mysql": (
        rf"{_BLOCK_COMMENT}|(?:--(?=\s|\Z)|#)[^\n]*",
        rf"{_STRING}|{_NAME}|`[^`]*`",
    ),
    "sqlite": (r"/\*.*?\*/|--[^\n]*", r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^]]*]"""),
}
_TOKENS = {
    vendor: re.compile(rf"(?:{comment})|({quoted}|/\*|\w[\w$]*|\S)", re.S)
    for vendor, (comment, quoted) in _SYNTAX.items()
}
#: What is left over of a string or a comment that the patterns above do not accept.
_DOUBTFUL = frozenset(["'", '"', "`", "/*"])
_NAME_IN_QUOTES = '"`'

_WRITE = Traits(Kind.WRITE)
_PLAIN_WRITE = Traits(Kind.WRITE, is_plain=True)


def classify(sql: str, vendor: str) -> Traits:
    if sql.startswith(("INSERT ", "UPDATE ", "DELETE ")) and ";" not in sql:
        return _PLAIN_WRITE  # All of the ORM's writes, which can be very long.
    pattern = _TOKENS.get(vendor, _TOKENS["postgresql"])
    tokens = [token for token in pattern.findall(sql) if token]
    is_dollar_quoted = vendor == "postgresql" and "$" in tokens
    if is_dollar_quoted or not _DOUBTFUL.isdisjoint(tokens):
        return _WRITE

    kind = Kind.CONTROL
    leaves_traces = False
    stays_open = False
    for words in _statements(tokens):
        own_kind = _kind(words)
        kind = max(kind, own_kind)
        leaves_traces = leaves_traces or own_kind is Kind.WRITE or _leaves_traces(words)
        if own_kind is not Kind.WRITE and words[0] in BEGINS | ENDS:
            stays_open = words[0] in BEGINS or "CHAIN" in words or "TO" in words
    functions = _functions(tokens)
    if functions:
        kind = max(kind, Kind.READ)
    return Traits(kind, leaves_traces or bool(functions), functions, False, stays_open)


def _statements(tokens: list[str]) -> list[list[str]]:
    """Split at semicolons, put in upper case, and drop the leading parentheses."""
    statements: list[list[str]] = [[]]
    for token in tokens:
        if token == ";":
            statements.append([])
        elif token != "(" or statements[-1]:
            statements[-1].append(token.upper())
    return [words for words in statements if words]


def _kind(words: list[str]) -> Kind:
    first, *rest = words
    if first in BEGINS and MODES.issuperset(rest):
        return Kind.BEGIN
    if first in ENDS and (MODES.issuperset(rest) or "TO" in rest):
        return Kind.CONTROL
    if first in ("RELEASE", "RESET", "UNLOCK"):
        return Kind.CONTROL
    if first == "SET":
        return _kind_of_set(words)
    # A savepoint counts as a read, so that the fence comes first and outlasts it.
    if first == "SAVEPOINT" or first in CHANGE_NO_ROWS:
        return Kind.READ
    is_query = (
        first in QUERIES
        or (first == "COPY" and ("TO", "STDOUT") in pairwise(words))
        or (first == "EXPLAIN" and not {"ANALYZE", "ANALYSE"}.intersection(rest))
    )
    if is_query and not _has_writing_clause(words):
        return Kind.READ
    return Kind.WRITE


def _kind_of_set(words: list[str]) -> Kind:
    if words[1:2] == ["TRANSACTION"]:
        return Kind.BEGIN
    if "FOR" in words or "PASSWORD" in words or _has_writing_clause(words):
        return Kind.WRITE
    if "SELECT" in words:
        return Kind.READ
    return Kind.CONTROL


def _has_writing_clause(words: list[str]) -> bool:
    """Return whether a query has one of the clauses by which a query can write."""
    for before, word in pairwise(words):
        if word in ("INTO", "DELETE", "NEXTVAL", "SETVAL"):
            return True
        if word == "UPDATE" and before not in ("FOR", "KEY"):
            return True
        if word == "VALUE" and before == "NEXT":
            return True
    return False


def _leaves_traces(words: list[str]) -> bool:
    if words[0] == "SET":
        return not {"LOCAL", "TRANSACTION", "CONSTRAINTS"}.isdisjoint(words[1:2])
    if words[0] in ("SELECT", "WITH"):
        return "UPDATE" in words or "SHARE" in words  # It locks rows.
    return words[0] not in ("SAVEPOINT", "RELEASE") and words[:2] != ["ROLLBACK", "TO"]


def _functions(tokens: list[str]) -> frozenset[str]:
    names = set()
    for name, following in pairwise(tokens):
        is_operator = len(name) == 1 and not name.isalnum() and name != "_"
        if following == "(" and not is_operator and name.upper() not in HARMLESS:
            is_quoted = name[0] in _NAME_IN_QUOTES
            names.add(name[1:-1] if is_quoted else name.lower())
    return frozenset(names)


#: For each server, a test for any function of some names that could change a row.
#: PostgreSQL's own have ids below 16384, and it lets only a volatile one write.
_MAY_WRITE = {
    "postgresql": "SELECT EXISTS (SELECT FROM pg_proc WHERE proname IN ({})"
    " AND provolatile = 'v' AND (oid >= 16384 OR proname ~ '^lo(_|write)|val$'))",
    "mysql": "SELECT EXISTS (SELECT 1 FROM information_schema.routines"
    " WHERE routine_type = 'FUNCTION' AND routine_name IN ({}))",
}


def functions_may_write(names: frozenset[str], connection: BaseDatabaseWrapper) -> bool:
    """Ask the server whether a call of one of these functions could change a row."""
    if not names or connection.vendor == "sqlite":
        return False
    are_simple = all(name.isascii() and name.isidentifier() for name in names)
    if not are_simple or connection.vendor not in _MAY_WRITE:
        return True
    listed = ", ".join(f"'{name}'" for name in names)
    (may_write,) = run_raw(connection, _MAY_WRITE[connection.vendor].format(listed))
    return bool(may_write)


def replace_row_count(sql: str, count: int) -> str:
    """Put a number in the place of MySQL's ``ROW_COUNT()``."""
    comment, quoted = _SYNTAX["mysql"]
    pattern = rf"({comment}|{quoted})|\bROW_COUNT\s*\(\s*\)"
    return re.sub(pattern, lambda m: m[1] or f"({count})", sql, flags=re.I | re.S)
