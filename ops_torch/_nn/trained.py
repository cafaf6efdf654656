"""What the modules share: arrays that an optimiser of ours updates in the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from ops_core._ops.embedding.arguments import with_batch, without_batch
from ops_core._ops.embedding.optimizers import Optimizer, checked_optimizer
from ops_core._ops.embedding.updates import take_step
from ops_core._primitives.embedding import lookup as kernels
from ops_core._primitives.embedding.bags import Bags
from ops_torch import embedding
from ops_torch._backend import TORCH
from ops_torch._launch import DTYPE_NAMES

KINDS = ("tables", "means", "squares")


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Any, indices: Any, offsets: Any, weights: Any, owner: Trained) -> Any:
        bags, tables, read = owner._bags(indices, offsets, weights), owner._arrays("tables"), []
        dtype, ctx.owner = DTYPE_NAMES[owner.learning_rate.dtype], owner
        if ctx.needs_input_grad[3]:
            # Another lookup's backward pass may change the rows before this one's needs them. The
            # result is made of the copies, or a compiler would put off making those.
            bags, tables = kernels.as_read(TORCH, bags, tables, dtype)
            ctx.features, read = bags.features, [bags.indices, *tables]
        ctx.save_for_backward(indices, offsets, weights, *read)
        return kernels.lookup(TORCH, bags, tables, "", dtype)

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> Any:
        (indices, offsets, weights, *read), owner, of_weights = ctx.saved_tensors, ctx.owner, None
        bags, tables = owner._bags(indices, offsets, weights), owner._arrays("tables")
        if read:
            as_read = bags.with_(indices=read[0], features=ctx.features)
            of_weights = kernels.weights_gradient(TORCH, as_read, read[1:], "", cotangent)
        rate = owner.learning_rate
        take_step(TORCH, owner.optimizer, tables, owner._state(), bags, cotangent, rate)
        return rate.new_empty(0), None, None, of_weights, None


class _Handle(torch.optim.Optimizer):
    """See `Trained.as_optimizer`."""

    def __init__(self, owner: Trained) -> None:
        super().__init__([owner._carrier], {"lr": owner.learning_rate})
        self._owner = owner

    def step(self, closure: Any = None) -> Any:
        """The backward pass has taken the step. This takes up a rate that was set by hand."""
        group, own = self.param_groups[0], self._owner.learning_rate
        if group["lr"] is not own:
            group["lr"] = own.fill_(group["lr"])
        return None if closure is None else closure()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._owner._saved(of_optimizer=True))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        missing, unexpected, errors = self._owner._load(state_dict, "", True, assign=False)
        if problems := [*errors, *(f"{key} does not fit" for key in missing + unexpected)]:
            raise ValueError(f"{type(self._owner).__name__}: {'; '.join(problems)}")


class Trained(torch.nn.Module):
    # Whether `state_dict` has the optimiser's state beside the tables.
    _saves_optimizer = True
    learning_rate: torch.Tensor  # It has the dtype of the sums.
    step: torch.Tensor

    def __init__(
        self, optimizer: Optimizer, tables: Sequence[torch.Tensor], options: Mapping[str, Any]
    ) -> None:
        """`options` are those of `lookup` and `update`."""
        super().__init__()
        widths = [x.shape[1] for x in tables]
        self._params = without_batch(TORCH, type(self).__name__, widths, **options).params
        self.optimizer = checked_optimizer(type(self).__name__, optimizer)
        state, like = optimizer.init(tables), tables[0]
        # A result needs a parameter behind it, or no backward pass would come.
        self._carrier = torch.nn.Parameter(like.new_empty(0, dtype=torch.float32))
        wide = torch.float64 if any(x.dtype == torch.float64 for x in tables) else torch.float32
        self._keep("learning_rate", like.new_tensor(optimizer.lr, dtype=wide))
        self._keep("step", state.step)
        self._attributes: dict[str, tuple[str, ...]] = {}
        for kind, arrays in zip(KINDS, (tables, state.means, state.squares)):
            self._attributes[kind] = tuple(f"_{kind}_{i}" for i in range(len(arrays)))
            for name, x in zip(self._attributes[kind], arrays):
                self._keep(name, x)

    def as_optimizer(self) -> torch.optim.Optimizer:
        """What to give a scheduler of `torch.optim.lr_scheduler`, to have it set `learning_rate`.

        Its `state_dict` is the state of the tables' optimiser. Ask for it once the module is on its
        device.
        """
        return _Handle(self)

    def _keep(self, name: str, x: torch.Tensor) -> None:
        self.register_buffer(name, x)

    def _entries(self, kind: str) -> Iterator[tuple[str, Any]]:
        """What a checkpoint has of one of `KINDS`: keys, and tensors that share its memory."""
        raise NotImplementedError

    def _arrays(self, kind: str) -> list[torch.Tensor]:
        held: Any = self._buffers or vars(self)  # `getattr` is as slow as a small lookup.
        return [held[name] for name in self._attributes[kind]]

    def _bags(self, indices: Any, offsets: Any, weights: Any) -> Bags:
        return Bags(indices, offsets, weights, *self._params)

    def _state(self) -> embedding.State:
        return embedding.State(self.step, (*self._arrays("means"),), (*self._arrays("squares"),))

    def _looked_up(self, indices: Any, offsets: Any, weights: Any) -> torch.Tensor:
        """Only the batch is checked here. The rest was made to fit, and the kernels see to it."""
        bags = with_batch(TORCH, self._bags(None, None, None), indices, offsets, weights)
        dtype = self.learning_rate.dtype
        batch = bags.indices, bags.offsets, None if bags.weights is None else bags.weights.to(dtype)
        if self.training and self._carrier.requires_grad and torch.is_grad_enabled():
            return _Lookup.apply(self._carrier, *batch, self)
        tables = self._arrays("tables")
        return kernels.lookup(TORCH, self._bags(*batch), tables, "", DTYPE_NAMES[dtype])

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """As the tables become a half type, the optimiser's numbers stay float32."""
        for name in ("learning_rate", "step", *sum(self._attributes.values(), ())):
            x = getattr(self, name)
            y = fn(x)
            is_rounded = y.element_size() == 2 and name not in self._attributes["tables"]
            setattr(self, name, x.to(y.device, torch.float32) if is_rounded else y)
        buffers, self._buffers = self._buffers, {}
        super()._apply(fn, recurse)
        self._buffers = buffers
        return self

    def _saved(self, of_optimizer: bool = False) -> Iterator[tuple[str, Any]]:
        if not of_optimizer:
            yield from self._entries("tables")
        if of_optimizer or self._saves_optimizer:
            yield from self._entries("means")
            yield from self._entries("squares")
            yield from (("step", self.step), ("learning_rate", self.learning_rate))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: x.detach() for key, x in self._saved()})

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool, *problems: Any
    ) -> None:
        assign = local_metadata.get("assign_to_params_buffers", False)
        for known, found in zip(problems, self._load(state_dict, prefix, False, assign)):
            known += found

    def _load(
        self, given: Mapping[str, Any], prefix: str, of_optimizer: bool, assign: bool
    ) -> tuple[list[str], list[str], list[str]]:
        """Returns the missing keys, the unexpected ones, and errors."""
        own, errors = {prefix + key: x for key, x in self._saved(of_optimizer)}, []
        for key in own.keys() & given.keys():
            if (shape := given[key].shape) != own[key].shape:
                errors.append(f"{key} has shape {tuple(shape)}, not {tuple(own[key].shape)}")
            else:
                self._restore(own[key], given[key].detach(), assign)
        others = [key for key in given if key.startswith(prefix) and key not in own]
        unexpected = [key for key in others if not self._is_elsewhere(key.removeprefix(prefix))]
        return [key for key in own if key not in given], unexpected, errors

    def _restore(self, own: Any, given: Any, assign: bool) -> None:
        if not assign:
            own.copy_(given)
            return
        self._buffers |= {name: given for name, x in self._buffers.items() if x is own}
        if self._carrier.device != given.device:
            empty = given.new_empty(0, dtype=torch.float32)
            self._carrier = torch.nn.Parameter(empty, self._carrier.requires_grad)

    def _is_elsewhere(self, key: str) -> bool:
        """Whether it names what another device holds."""
        return False
