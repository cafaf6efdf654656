"""Hugging Face transformers' attention and experts on our kernels."""

from transformers.integrations.moe import ExpertsInterface as _ExpertsInterface
from transformers.masking_utils import AttentionMaskInterface as _AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface as _AttentionInterface

from ops_torch._integrations.transformers.attention import attention as _attention
from ops_torch._integrations.transformers.experts import experts as _experts
from ops_torch._integrations.transformers.masks import create_mask as _create_mask


def register() -> None:
    """Makes "jagged_ops" a value of `attn_implementation` and of `experts_implementation`.

    >>> import transformers
    >>> register()
    >>> "jagged_ops" in transformers.AttentionInterface()
    True
    """
    _AttentionInterface.register("jagged_ops", _attention)
    # Without a mask function of the same name, an attention function gets no mask.
    _AttentionMaskInterface.register("jagged_ops", _create_mask)
    _ExpertsInterface.register("jagged_ops", _experts)


__all__ = ["register"]
