"""Steps tables at the end of each backward pass that gives them a gradient."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import is_, methodcaller
from typing import Any, Self

import torch
from torch import Tensor

from ops_core._ops.embedding.optimizers import Optimizer, checked_optimizer
from ops_core._primitives.embedding.bags import Bags, Uses
from ops_core._primitives.embedding.lookup import dots
from ops_torch import _private
from ops_torch._backend import TORCH
from ops_torch._migrations.checkpoints import upgraded_schedule
from ops_torch._tables import optimizer_checkpoints
from ops_torch._tables.formulas import ParamState
from ops_torch._tables.gradient import RowGradient
from ops_torch._tables.parameter import STEPPERS, SteppedTable, local_part
from ops_torch._tables.passes import BackwardPass
from ops_torch._tables.settings import ParamGroup, saved_states, settings_of
from ops_torch._tables.steps import (
    KINDS,
    is_capturing,
    local_state,
    state_beside,
    state_types,
    step_rows,
    take_steps,
)
from ops_torch._tables.terms import SavedLookup


class _Shared(dict[Any, Any]):
    """A dict that stays shared under `torch.export`, which copies a module's plain dicts."""


class Stepper(torch.nn.Module):
    """The optimiser of a module whose tables step in the backward pass.

    A table may be replaced, so it is known by its *place*: the module's dict of parameters, and its
    key there. The stepper is the module's last child, so `to`, `load_state_dict` and `deepcopy`
    reach it after the tables, and it can move its state to match.
    """

    __module__ = "ops_torch.nn"

    def __init__(
        self,
        op: str,
        optimizer: Optimizer,
        places: Mapping[str, tuple[Any, str]],
        *,
        is_sharded: bool = False,
        copyable: bool = False,
    ) -> None:
        """With `copyable`, the tables become `SteppedTable`s, whose `copy_` needs no `no_grad`."""
        super().__init__()
        self.op, self.optimizer = op, checked_optimizer(op, optimizer)
        self.is_sharded, self.copyable = is_sharded, copyable
        self.means: dict[str, Tensor] = {}
        self.squares: dict[str, Tensor] = {}
        self.step = torch.zeros((), dtype=torch.int32, device="meta")
        self._start(places, vars(optimizer) | {"params": []}, self.step.float())

    def _start(self, places: Mapping[str, Any], group: dict[str, Any], rate: Tensor) -> None:
        self.group = ParamGroup(group, rate)
        self.places = _Shared(places)
        self.state: Any = _Shared()
        self._tables: list[Tensor] = []
        self._states: dict[int, ParamState] = {}
        self._hooks: list[Any] = []
        self._passes: weakref.WeakValueDictionary[int, BackwardPass] = weakref.WeakValueDictionary()
        self._assigned: dict[str, Tensor] = {}
        optimizer_checkpoints.install()
        self.follow()

    @property
    def learning_rate(self) -> Tensor:
        return self.group.rate

    def as_optimizer(self) -> torch.optim.Optimizer:
        return StepperOptimizer(self)

    def saved(self) -> dict[str, Tensor]:
        """The optimiser's state, by the keys that it has in the module's `state_dict`."""
        arrays = {f"{k}.{name}": x for k in KINDS for name, x in getattr(self, k).items()}
        return arrays | {"step": self.step, "learning_rate": self.learning_rate}

    def load(
        self,
        state_dict: Mapping[str, Tensor],
        prefix: str,
        assign: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Loads what `saved` gave, as the last part of a module's `_load_from_state_dict`."""
        for name, x in self.saved().items():
            if (key := prefix + name) in unexpected:
                unexpected.remove(key)
            if (given := state_dict.get(key)) is None:
                missing.append(key)
            elif given.shape != x.shape:
                errors.append(f"{key} has shape {tuple(given.shape)}, not {tuple(x.shape)}")
            elif not assign:
                x.copy_(given.detach())
            else:  # `follow` takes it, once the tables have been assigned too.
                self._assigned[name] = given.detach()

    def agree(self, is_finite: bool) -> bool:
        """Whether to take this pass's step. Sharded tables ask the other ranks here."""
        return is_finite

    def follow(self) -> None:
        """Takes over the tables that are now in its places, and moves its state to match them."""
        assigned, self._assigned = self._assigned, {}
        self.step = assigned.pop("step", self.step)
        self.group.rate = assigned.pop("learning_rate", self.group.rate)
        for key, x in assigned.items():
            kind, _, name = key.partition(".")
            getattr(self, kind)[name] = x
        STEPPERS.update({(id(held), key): self for held, key in self.places.values()})
        self._adopt([held[key] for held, key in self.places.values()])

    def _adopt(self, tables: list[Tensor]) -> None:
        if not self.is_sharded and any(hasattr(x, "device_mesh") for x in tables):
            self._refuse("they cannot be DTensors", "Use ShardedEmbeddingTables, or make")
        for table, hook in zip(self._tables, self._hooks):
            hook.remove()
            self.state.pop(table, None)  # TorchRec's wrappers keep entries there too.
        self._tables, rate = tables, self.group["lr"]
        self._hooks = [self._hooked(table, number) for number, table in enumerate(tables)]
        wide = torch.float64 if any(x.dtype == torch.float64 for x in tables) else torch.float32
        self.step = state_beside(self.step, (), torch.int32, tables[0])
        self.group.rate = state_beside(self.group.rate, (), wide, tables[0])
        self.group.update(lr=rate, params=list(tables))
        for number, (name, table) in enumerate(zip(self.places, tables)):
            state = self.state.setdefault(table, {"step": self.step})
            for kind, spec in state_types(self.optimizer, table).items():
                arrays = getattr(self, kind)
                arrays[name] = state.setdefault(kind, state_beside(arrays.get(name), *spec, table))
            self._states[number] = local_state(table, state, self.step)
        self._are_distinct = len(set(tables)) == len(tables)
        self._shapes = [local_part(x).shape for x in tables]

    def _hooked(self, table: Tensor, number: int) -> Any:
        if self.copyable and type(table) is torch.nn.Parameter:
            table.__class__ = SteppedTable
        reference = weakref.ref(self)
        # A frozen table refuses a hook, but may be thawed later.
        learns, table.requires_grad = table.requires_grad, True
        hook = table.register_post_accumulate_grad_hook(
            partial(_after_accumulation, reference, number)
        )
        table.requires_grad = learns
        return hook

    def reset_parameters(self) -> None:
        self.follow()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.follow()
        return self

    def _load_from_state_dict(self, *_: Any) -> None:
        self.follow()

    def __getstate__(self) -> dict[str, Any]:
        derived = ("state", "_tables", "_states", "_hooks", "_passes", "_shapes")
        kept = {name: x for name, x in super().__getstate__().items() if name not in derived}
        return kept | {"rate": self.learning_rate, "places": dict(self.places)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start(state["places"], state["group"], vars(self).pop("rate"))

    def learns(self, tables: Sequence[Tensor]) -> bool:
        """Whether a lookup made now will step in backward. It raises if that would go wrong."""
        if not (self.training and torch.is_grad_enabled() and any(x.requires_grad for x in tables)):
            return False
        if _private.is_exporting():
            self._refuse("an exported program would not train them", "Call eval() first, or make")
        if _private.is_autocasting() and TORCH.autocast_dtype(self.step) == "float16":
            self._refuse("a loss scale would scale their steps", "Use bfloat16, or make")
        if not self.is_sharded and _private.is_data_parallel():
            remedy = "Use ops_torch.nn.ShardedEmbeddingTables, or make"
            self._refuse("DistributedDataParallel cannot average their gradients", remedy)
        return True

    def _refuse(self, reason: str, remedy: str) -> None:
        raise RuntimeError(
            f"{self.op}: these tables step in the backward pass, so {reason}. {remedy} them "
            "without an optimizer and train them with one of ops_torch.optim"
        )

    def frozen(self, tables: Sequence[Tensor]) -> list[Tensor]:
        """Detaches the tables for a lookup without a step, but not those of `functional_call`."""
        if _private.is_exporting():
            return [x.detach() for x in tables]
        return [x.detach() if any(x is table for table in self._tables) else x for x in tables]

    def takes(
        self, bags: Bags, tables: Sequence[Tensor], wanted: Sequence[bool], cotangent: Tensor
    ) -> bool:
        """Tries to take a lookup's gradient directly, and not through each table's `.grad`.

        That saves a copy of the cotangent, and a tensor for each table. It returns False if a hook
        or `autograd.grad` would see the difference.
        """
        if (
            len(tables) != len(self._tables)
            or not all(map(is_, tables, self._tables))
            or not _private.accumulates_unseen(tables, known_hooks=1)
        ):
            return False
        self._pass().add_lookup(SavedLookup(bags, self._shapes, cotangent), wanted)
        return True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _collect(self, number: int, table: Tensor) -> None:
        gradient, table.grad = local_part(table.grad), None
        # A lookup in `eval` mode gives no gradient, but a tied layer does.
        if isinstance(gradient, RowGradient):
            self._pass().add(number, gradient.for_step())
        elif self.training:
            self._pass().add(number, gradient)
        if self.training and _private.in_compiled_autograd():
            self._step_now(self._pass())

    def _step_now(self, found: BackwardPass) -> None:
        """Compiled autograd never ends a pass, so tables step one by one, as the same step."""
        if found.first_count is None:
            found.first_count = self.step.clone()
        reached = self.step.clone()
        self.step.copy_(found.first_count)
        self._finish(found)
        self.step.clamp_(min=reached)
        found.clear()

    def _pass(self) -> BackwardPass:
        return BackwardPass.current(self._passes, self._finish)

    def _finish(self, found: BackwardPass) -> None:
        """Takes the step at the end of a backward pass, unless a gradient is not finite."""
        with torch.no_grad():
            settings, rate = settings_of(type(self.optimizer), self.group), self.group.rate
            lookup = found.only_lookup() if self._are_distinct else None
            if lookup is not None and is_capturing(rate):
                self._step_if_finite(settings, lookup)
                return
            if lookup is not None and lookup.is_bounded:
                if self.agree(True):
                    step_rows(settings, rate, lookup, self._states, self.step)
                return
            gradients, is_finite = found.gradients([x.weights for x in self._states.values()])
            # A rank whose rows were not read counts the step too.
            if self.agree(is_finite) and (gradients or self.is_sharded):
                take_steps(settings, rate, [(self._states[i], g) for i, g in gradients.items()])
                self.step += 1

    def _step_if_finite(self, settings: Optimizer, lookup: SavedLookup) -> None:
        """A CUDA graph cannot branch on the host, so it skips a step by emptying every bag."""
        bags, g, count = lookup.bags, lookup.cotangent, self.step.clone()
        # Each id's product of row and cotangent is finite only if that part of the cotangent is.
        products = dots(TORCH, bags, [x.weights for x in self._states.values()], "", g)
        if bags.weights is not None:
            is_live = Uses(TORCH, bags, [rows for rows, _ in self._shapes]).is_live
            products *= torch.where(is_live, bags.weights, 0)
        is_finite = products.isfinite().all()
        bags = bags.with_(offsets=torch.where(is_finite, bags.offsets, 0))
        step_rows(
            settings, self.group.rate, SavedLookup(bags, self._shapes, g), self._states, count
        )
        self.step.copy_(torch.where(is_finite, count, self.step))


class StepperOptimizer(torch.optim.Optimizer):
    """What `as_optimizer()` returns. It shares the parameter group and state of a `Stepper`."""

    def __init__(self, stepper: Stepper) -> None:
        defaults = {name: stepper.group[name] for name in vars(stepper.optimizer)}
        super().__init__([{"params": []}], defaults)
        self._stepper, self.param_groups, self.state = stepper, [stepper.group], stepper.state

    def __reduce__(self) -> Any:
        return methodcaller("as_optimizer"), (self._stepper,)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Only calls `closure`, as the backward pass takes the step."""
        with torch.enable_grad():
            return None if closure is None else closure()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group["params"]:
            raise ValueError(
                "as_optimizer() steps its module's tables only: use a second optimiser"
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = upgraded_schedule(self._stepper, state_dict)
        states = saved_states(self, type(self._stepper.optimizer), state_dict)
        for table, saved in states.items():
            for kind, value in saved.items():
                self.state[table][kind].copy_(torch.as_tensor(value))
        (group,) = state_dict["param_groups"]
        self._stepper.group.update({key: x for key, x in group.items() if key != "params"})


@_private.untraced
def _after_accumulation(reference: weakref.ref[Stepper], number: int, table: Tensor) -> None:
    if table.grad is not None and (stepper := reference()) is not None:
        stepper._collect(number, table)


def follow_assignment(module: torch.nn.Module, name: str, table: Any) -> None:
    """torch's hook before any parameter is set. It lets a stepper follow a replaced table."""
    held = module._parameters
    stepper = STEPPERS.get((id(held), name))
    if table is not None and stepper is not None and not stepper._assigned:
        places = zip(stepper.places.values(), stepper._tables)
        stepper._adopt([table if d is held and k == name else x for (d, k), x in places])


torch.nn.modules.module.register_module_parameter_registration_hook(follow_assignment)
