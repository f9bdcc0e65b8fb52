"""Cutting a lifted program into tiles, so that it stays within a limit on memory.

Tiles are cut from the traced program, and not from its plan. Only there is it still known that an
axis of one array is an axis of another, and that a reduction can be done in parts.

1. `stored` selects from columns while they are still packed, and gives unpacking a step of its own.
2. `splits`, `through` and `folds` say how each primitive can be computed a tile at a time.
3. `loops` follows one axis through a body, and finds the steps that can share a loop over it.
4. `sizing` chooses the size of a loop's tiles.
5. `enclosures` keeps the program's own loops and branches from holding large operands.
6. `divisions` finds what must run before and after a loop, and puts the three plans together.
7. `fitting` chooses among the loops, and fits the other two parts in the same way.
8. If that finds no plan, `moves` rewrites the body so that more of it can be cut.
9. If that finds none either, `obstacles` names a step for the error.
"""
