"""Working on the groups that ids name alone, where those are few of many."""

from __future__ import annotations

from ops_core._backend import AnyBackend, Size
from ops_core._grouping import Grouping
from ops_core._primitives.sparse import USED_SEGMENTS


def used_groups(xp: AnyBackend, ids: Grouping, groups: Size) -> tuple[Grouping, Grouping] | None:
    """The rows among as many groups as there are rows, and those groups among all; if it pays."""
    rows = ids.array.shape[-1]
    if ids.kind == "offsets" or not (xp.is_static(rows) and xp.is_static(groups)):
        return None
    if groups < 4096 or groups // 8 <= rows:
        return None
    renumbered, used = xp.bind(USED_SEGMENTS, grouping=ids, segments=groups)
    return Grouping(renumbered, "ids", ids.name), Grouping(used, "ids", ids.name)
