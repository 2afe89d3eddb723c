"""Find the names that a definition's source uses. The build does that too, so that a server need not parse."""

import ast
import contextlib
import functools
import symtable
from collections.abc import Iterable, Iterator

from nojit.format.recorded import Definition, Names, short_digest


def names_by_source(definitions: Iterable[Definition]) -> dict[str, Names]:
    """Return the names in each definition, by the digest of its source."""
    found = {}
    for source in (each.source for each in definitions if each.kind != "library"):
        with contextlib.suppress(SyntaxError, ValueError):  # the compile reports it, if a variant uses it
            found[short_digest(source)] = names_in(source)
    return found


@functools.lru_cache(maxsize=4096)
def names_in(source: str) -> Names:
    """Parse `source`, and sort its names by how it uses them."""
    top = symtable.symtable(source, "<kernel>", "exec")
    # Some versions of Python add names of their own, such as ".0" for a comprehension.
    symbols = [it for table in _nested_tables(top) for it in table.get_symbols() if it.get_name().isidentifier()]
    inside = {symbol.get_name() for symbol in symbols if symbol.is_global() and symbol.is_referenced()}
    parameters = {symbol.get_name() for symbol in symbols if symbol.is_parameter()}
    read = {symbol.get_name() for symbol in symbols if symbol.is_referenced() or symbol.is_assigned()}
    outside = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_referenced()}
    locals_ = read - parameters - inside - outside
    groups = inside, outside - inside, locals_, read & parameters, {*_dotted_names(source)}
    return Names(*(tuple(sorted(group)) for group in groups))


def _dotted_names(source: str) -> Iterator[str]:
    """Yield each chain of attributes that starts at a name, such as "tl.math.exp" and "tl.math"."""
    for node in ast.walk(ast.parse(source)):
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if attributes and isinstance(node, ast.Name):
            yield ".".join([node.id, *attributes])


def _nested_tables(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    for child in table.get_children():
        yield child
        yield from _nested_tables(child)
