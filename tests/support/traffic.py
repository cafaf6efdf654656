"""The formulas of docs/distributed.md for the bytes that a device sends for a table in a step."""

from typing import NamedTuple

COUNTED_ON, TABLES, SIZE, WIDTH = 4, 16, 1024, 64


class Case(NamedTuple):
    framework: str
    placement: str
    rows: int
    each: int  # The ids in a bag.
    formula: str

    def bytes_on(self, devices):
        count = SIZE * self.each
        numbers = {"P": devices, "B": SIZE, "D": WIDTH, "N": count, "U": min(count, self.rows)}
        return eval(self.formula, numbers)


_FETCHED = "(P-1)/P * U * (8*D + 4)"
CASES = {
    "Whole, pooled": Case("torch", "auto", 4096, 4, "(P-1)/P * (B * (8*D + 4) + 4*N)"),
    "Whole, of 100 rows, with bags of 1, fetched": Case("torch", "auto", 100, 1, _FETCHED),
    "Split, with bags of 1, fetched": Case("torch", "rows", 4096, 1, _FETCHED),
    "Split, with bags of 100, pooled": Case(
        "torch", "rows", 4096, 100, "(P-1) * (B * (8*D + 4) + 4*N/P)"
    ),
    "Whole": Case("jax", "auto", 4096, 4, "(P-1) * (B * (8*D + 4)/P + 4*N)"),
    "Split": Case("jax", "rows", 4096, 4, "(P-1) * (B * (8*D + 4) + 4*N)"),
}
