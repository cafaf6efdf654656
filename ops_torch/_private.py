"""Every use of torch's private interfaces."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch._functorch.utils import enable_single_level_autograd_function
from torch._library.effects import EffectType
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad, profiler
from torch.autograd.function import _SingleLevelFunction

__all__ = [
    "DataDependentOutputException",
    "enable_single_level_autograd_function",
    "temporarily_pop_interpreter_stack",
]

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])


class SingleLevelFunction(_SingleLevelFunction):
    apply: Any
    # Compiled autograd asks for this, and then guards on whatever the backward pass reads.
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


set_forward_grad_enabled = forward_ad._set_fwd_grad_enabled
is_forward_grad_enabled = _C._is_fwd_grad_enabled
check = torch._check
register_namedtuple = torch.utils._pytree._register_namedtuple
is_jit_tracing = torch.jit._trace.is_tracing
# (sizes, strides, dtype). It parses no keywords, and so takes a third of the time of `empty`.
empty_on_cpu = _C._dynamo.guards._empty_strided_cpu
# What inductor's own launch code uses. See `attach_cuda` in tensors.h.
CUDA_HOOKS = (
    _C._dynamo.guards._empty_strided_cuda,
    torch.cuda._exchange_device,
    torch.cuda._maybe_exchange_device,
    lambda device: _C._cuda_getCurrentRawStream(device),
)


def register_holder(cls: Any, array: str, constant: str, name: str) -> None:
    """Makes a pytree of `cls(array, constant)`, whose one leaf is the attribute `array`."""
    trees: Any = torch.utils._pytree
    trees.register_pytree_node(
        cls,
        lambda x: ([getattr(x, array)], getattr(x, constant)),
        lambda leaves, context: cls(*leaves, context),
        serialized_type_name=name,
        flatten_with_keys_fn=lambda x: (
            [(trees.GetAttrKey(array), getattr(x, array))],
            getattr(x, constant),
        ),
    )


def _mask(*names: str) -> int:
    mask = 0
    for name in names:
        mask |= _C.DispatchKeySet(_C._parse_dispatch_key(name)).raw_repr()
    return mask


_UNUSUAL_FOR_THREAD = ~_mask("BackendSelect", "ADInplaceOrView")
_UNUSUAL_FOR_TENSOR = ~_mask(
    "CPU", "AutogradCPU", "AutocastCPU", "CUDA", "AutogradCUDA", "AutocastCUDA", "ADInplaceOrView"
)
_PLAIN_TYPES = [torch.Tensor, torch.nn.Parameter]
# For a subclass that overrides no op, so that its calls can skip the dispatcher too.
treat_as_plain = _PLAIN_TYPES.append


# Looking these up, and binding a method to each key set, would show in a small call.
_thread_keys, _tensor_keys = _C._dispatch_tls_local_include_set, _C._dispatch_keys
_bits_of, _in_function_mode = _C.DispatchKeySet.raw_repr, _C._is_torch_function_mode_enabled


def nothing_intercepts(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the dispatcher would only lead to our own kernels: no mode, transform or subclass."""
    if (
        _bits_of(_thread_keys()) & _UNUSUAL_FOR_THREAD
        or _in_function_mode()
        or profiler._is_profiler_enabled
    ):
        return False
    for x in tensors:
        if type(x) not in _PLAIN_TYPES or _bits_of(_tensor_keys(x)) & _UNUSUAL_FOR_TENSOR:
            return False
    return True


is_autocasting = _C._is_any_autocast_enabled

# The same question, in the terms of `attach_shortcuts` in shortcut.h. Key sets are slow to read.
SHORTCUT_CHECKS = (
    (torch.Tensor, torch.nn.Parameter),
    torch.is_grad_enabled,
    is_autocasting,
    partial(_C._autograd._top_saved_tensors_default_hooks, True),
    (
        _in_function_mode,
        _C._len_torch_dispatch_stack,
        _C._are_functorch_transforms_active,
        _C._is_tracing,
    ),
    ((profiler, "_is_profiler_enabled", False), (forward_ad, "_current_level", -1)),
)


def is_traced_or_transformed() -> bool:
    """Whether results may be no ordinary tensors, or the ops be recorded and replayed.

    Selective checkpointing, for one, is a mode that counts on seeing the same ops twice.
    """
    return (
        _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or in_forward_mode()
        or _C._len_torch_dispatch_stack() > 0
    )


def version_of(x: torch.Tensor) -> int | None:
    """How often it was changed in place, if that is counted."""
    return None if x.is_inference() else x._version


# Fake, meta and wrapper tensors have other keys, and no memory of their own.
_HAS_NO_MEMORY = _UNUSUAL_FOR_TENSOR & ~_mask("Conjugate", "Negative")


def has_lost_storage(x: torch.Tensor) -> bool:
    """Whether its storage was freed or shrunk, as FSDP does. torch's own ops crash on that."""
    while _bits_of(_tensor_keys(x)) & _HAS_NO_MEMORY:
        if not _C._functorch.is_functorch_wrapped_tensor(x):
            return False
        x = _C._functorch.get_unwrapped(x)
    if not torch.overrides.has_torch_function_unary(x):
        return _passes_its_storage(x)
    with _C.DisableTorchFunction():  # A mode may be recording, and has no use for these calls.
        return _passes_its_storage(x)


def _passes_its_storage(x: torch.Tensor) -> bool:
    span = x.numel()
    if span > 0 and not x.is_contiguous():
        span = 1 + sum([(n - 1) * stride for n, stride in zip(x.shape, x.stride())])
    return span > 0 and x.untyped_storage().nbytes() < (x.storage_offset() + span) * x.itemsize


def is_exporting() -> bool:
    """torch 2.10 takes `torch.compiler.is_exporting()` to be true in all code that it compiles."""
    return torch.compiler._is_exporting_flag


def is_fake_or_traced() -> bool:
    """Whether new tensors have to be made in sight of a tracer, or have to be fake."""
    keys = _C._TorchDispatchModeKey
    return _C._len_torch_dispatch_stack() > 0 and any(
        _C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL)
    )


@contextmanager
def unobserved() -> Iterator[None]:
    """No mode or transform sees what runs in here, so the tensors that it makes are plain."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch():
        yield


def keep_in_order(op: Any) -> None:
    """Compilers neither drop calls of this custom op, nor change their order."""
    op.register_effect(EffectType.ORDERED)


def process_group_named(name: Any) -> Any:
    c10d: Any = torch.distributed.distributed_c10d
    return c10d._resolve_process_group(name)


def timeout_of(group: Any) -> timedelta:
    """How long a gloo group waits for a rank."""
    return group._get_backend(torch.device("cpu")).options._timeout


def has_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_gradient_hooks(x: torch.Tensor) -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def is_swappable(x: Any) -> bool:
    """Whether nothing but its Python object refers to it, as `swap_tensors` needs."""
    return x._use_count() == 1 and not weakref.getweakrefs(x)


has_global_hooks = torch.nn.modules.module._has_any_global_hook


def is_data_parallel(least_ranks: int = 2) -> bool:
    """Whether this is the forward pass of a DistributedDataParallel with that many ranks."""
    active = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return active is not None and torch.distributed.get_world_size() >= least_ranks


# For tensor subclasses that have no memory, and answer ops in `__torch_dispatch__`.
wrapper = torch.Tensor._make_wrapper_subclass
no_torch_function = _C._disabled_torch_function_impl
map_only = torch.utils._pytree.tree_map_only
allow_foreach: Callable[[Any], None] = torch.utils._foreach_utils._foreach_supported_types.append


def untraced(function: _Function) -> _Function:
    """For a function that only torch's native code calls: dynamo compiles nothing under it.

    `torch.compiler.disable` does the same with a wrapper, which costs microseconds in each call.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


sparse_mm, sparse_entries = _C._sparse._sparse_mm, torch.Tensor._nnz


def coo_parts(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse COO tensor, coalesced or not."""
    return x._indices(), x._values()


def is_plain(x: torch.Tensor) -> bool:
    return type(x) in _PLAIN_TYPES


def has_aliases(x: torch.Tensor) -> bool:
    """Whether another tensor shares its memory. It and the storage object here count for two."""
    storage = x.untyped_storage()
    return _C._storage_Use_Count(storage._cdata) > 2


backward_pass_id = _C._current_graph_task_id
running_node = _C._current_autograd_node


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Calls it when the running backward pass has ended, unless that fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_compiled_autograd() -> bool:
    """There `after_backward_pass` never calls back, and each leaf gets its whole gradient once."""
    return torch._dynamo.compiled_autograd.in_compiled_autograd_region


def accumulates_unseen(leaves: Sequence[torch.Tensor], known_hooks: int) -> bool:
    """Whether this backward pass adds to every leaf's `.grad`, and no hook of a user's watches.

    `autograd.grad` and `backward(inputs=...)` do not. The caller has registered `known_hooks`
    post-accumulate hooks on each leaf.
    """
    for x in leaves:
        if x._backward_hooks or len(x._post_accumulate_grad_hooks or ()) > known_hooks:
            return False
    return torch.autograd._is_checkpoint_valid() and not in_compiled_autograd()


def is_functionalized(x: torch.Tensor) -> bool:
    """Whether AOTAutograd, the tracer of torch.compile's backward passes, has wrapped it."""
    return isinstance(x, FunctionalTensor)


def is_batched(x: torch.Tensor) -> bool:
    """Whether either kind of `vmap` maps it."""
    return _C._functorch.is_legacy_batchedtensor(x) or (are_transforms_active() and is_vmapped(x))


def keep_from_data_parallel(ddp: Any, module: torch.nn.Module, names: set[str]) -> None:
    """Has a DistributedDataParallel that is being built neither broadcast nor reduce parameters."""
    ddp.parameters_to_ignore |= names
    others: list[torch.Tensor] = [
        x for name, x in module.named_parameters() if name not in ddp.parameters_to_ignore
    ]
    if not any(x.requires_grad for x in others):
        # Its reducer cannot be built without a parameter, so it gets one that nothing uses.
        others.append(torch.zeros(1, device=ddp._module_parameters[0].device, requires_grad=True))
        ddp._build_params_for_reducer = partial(_only_parameter, ddp, others[-1])
        ddp._build_debug_param_to_name_mapping = _no_names
    ddp._module_parameters = others


def _only_parameter(ddp: Any, x: torch.Tensor) -> Any:
    ddp._assign_modules_buffers()
    return [x], [False]


def _no_names(_: Any) -> dict[int, str]:
    return {}


def mesh_without_group(cls: Any, device_type: str, ranks: Sequence[int]) -> Any:
    """A DeviceMesh of class `cls`. Making it a process group would take every rank of the job."""
    return cls(device_type, ranks, _init_backend=False)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def below_autograd(op: Any, keyset: Any) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with _C._AutoDispatchBelowAutograd():
            return op.redispatch(keyset & _C._after_autograd_keyset, *args)

    return call


def below_updates(op: Any, keyset: Any) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with _C._AutoDispatchBelowADInplaceOrView():
            return op.redispatch(keyset & _C._after_ADInplaceOrView_keyset, *args)

    return call


batch = _C._functorch._add_batch_dim
_VMAP = _C.DispatchKeySet(_C.DispatchKey.FuncTorchBatched)


def unbatch(x: torch.Tensor, level: int) -> tuple[torch.Tensor, int | None]:
    """`x` outside that level of `vmap`, and its batch axis if it has one."""
    # What `vjp` has saved is still wrapped for a level that has ended.
    while _C._functorch.is_dead_tensor_wrapper(x):
        x = _C._functorch.get_unwrapped(x)
    return _C._functorch._unwrap_batched(x, level)


def vmap_level() -> int:
    return _C._functorch.peek_interpreter_stack().level()


def is_plain_vmap() -> bool:
    """Whether the innermost transform is `vmap`, and no function mode comes before it."""
    innermost = _C._functorch.peek_interpreter_stack()
    is_vmap = innermost is not None and innermost.key() == _C._functorch.TransformType.Vmap
    return is_vmap and not _in_function_mode()


def below_vmap() -> Any:
    return _C._ExcludeDispatchKeyGuard(_VMAP)


are_transforms_active = _C._are_functorch_transforms_active


def vmap_levels_of(x: Any) -> set[int]:
    """The levels of `vmap` that map a value."""
    levels = set()
    while isinstance(x, torch.Tensor) and _C._functorch.is_functorch_wrapped_tensor(x):
        if _C._functorch.is_batchedtensor(x):
            levels.add(_C._functorch.maybe_get_level(x))
        x = _C._functorch.get_unwrapped(x)
    return levels


def unwrapped(x: torch.Tensor) -> torch.Tensor:
    """The tensor that holds the data of one that `torch.func` has wrapped."""
    while _C._functorch.is_functorch_wrapped_tensor(x):
        x = _C._functorch.get_unwrapped(x)
    return x


def is_vmapped(x: torch.Tensor) -> bool:
    return bool(vmap_levels_of(x))


def different_randomness_levels() -> set[int]:
    """The levels of `vmap` whose elements are each to draw their own random numbers."""
    return {
        transform.level()
        for transform in torch._functorch.pyfunctorch.retrieve_all_functorch_interpreters()
        if isinstance(transform, torch._functorch.pyfunctorch.VmapInterpreter)
        and transform.randomness() == "different"
    }


# `autograd.grad(is_grads_batched=True)` and `autograd.functional` use an older vmap.


def legacy_vmap_level() -> int:
    _C._vmapmode_increment_nesting()
    return _C._vmapmode_decrement_nesting()


def legacy_unbatch(x: torch.Tensor, level: int) -> torch.Tensor:
    """`x` with that level's batch axis in front, of extent 1 if it has none."""
    return torch._remove_batch_dim(x, level, 1, 0)


def legacy_batch(x: torch.Tensor, level: int) -> torch.Tensor:
    return torch._add_batch_dim(x, 0, level)
