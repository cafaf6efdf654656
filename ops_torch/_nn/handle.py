"""The tables' optimiser, in the form that torch's schedulers take."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from ops_torch._nn.trained import Trained


class _Group(dict[str, Any]):
    """Its "lr" stays the module's own tensor, which a new rate is written into."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, self[key].fill_(value) if key == "lr" and key in self else value)


class Handle(torch.optim.Optimizer):
    def __init__(self, owner: Trained) -> None:
        super().__init__([_Group(params=[owner._carrier], lr=owner.learning_rate)], {})
        self._owner = owner

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_owner": self._owner}

    def step(self, closure: Any = None) -> Any:
        """The backward pass has taken the step."""
        return None if closure is None else closure()

    def state_dict(self) -> dict[str, Any]:
        """Its "schedule" is what a scheduler has noted, such as the initial rate."""
        notes = {k: x for k, x in self.param_groups[0].items() if k not in ("params", "lr")}
        return dict(self._owner._saved(of_optimizer=True), schedule=notes)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        arrays = {key: x for key, x in state_dict.items() if key != "schedule"}
        missing, unexpected, errors = self._owner._load(arrays, "", True, assign=False)
        if problems := [*errors, *(f"{key} does not fit" for key in missing + unexpected)]:
            raise ValueError(f"{type(self._owner).__name__}: {'; '.join(problems)}")
        self.param_groups[0].update(state_dict.get("schedule", {}))
