"""What the emulator counts, and the budgets that stand in for time."""

import ctypes
from typing import NamedTuple

from xla_ffi import _bindings, _loader


class Counts(NamedTuple):
    launches: int
    sectors: int
    shared_packs: int
    bank_conflicts: int

    @classmethod
    def of(cls, step):
        emulator, counts = ctypes.CDLL(_loader.CUDA_LIBRARY), (ctypes.c_longlong * 4)()
        poisons = _bindings.set_poison(False)
        emulator.emulator_start_counting()
        try:
            step()
        finally:
            emulator.emulator_stop_counting(counts)
            _bindings.set_poison(poisons)
        return cls(*counts)

    def assert_within(self, launches=None, least_bytes=None, bank_conflicts=None):
        if launches is not None:
            assert 0 < self.launches <= launches, self
        if least_bytes is not None:
            assert least_bytes <= 32 * self.sectors <= 1.15 * least_bytes, (self, least_bytes)
        if bank_conflicts is not None:
            assert self.shared_packs > 0, self
            assert self.bank_conflicts <= bank_conflicts, self
