from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar

from torch import Tensor, nn

from apexjit.ops.sparsity import mask_for
from apexjit.optim.pruning import MaskedParameter, mask_steps

_NamesByType = Mapping[type, Sequence[str]]

_WEIGHTS: _NamesByType = {
    nn.Linear: ["weight"],
    nn.Conv1d: ["weight"],
    nn.Conv2d: ["weight"],
    nn.Conv3d: ["weight"],
    nn.MultiheadAttention: ["in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"],
}


class ASP:
    """Automatic 2:4 sparsity, for one model and one optimizer in a process.

    Channels are never permuted. Calls out of order raise AssertionError.
    """

    _parameters: ClassVar[list[MaskedParameter] | None] = None
    _calculator: ClassVar[Callable[[Tensor], Tensor]]
    _verbosity: ClassVar[int] = 0
    _has_optimizer: ClassVar[bool] = False

    @classmethod
    def init_model_for_pruning(
        cls,
        model: nn.Module,
        mask_calculator: str | Callable[[Tensor], Tensor] = "m4n2_1d",
        verbosity: int = 3,
        whitelist: Collection[type] = tuple(_WEIGHTS),
        allowed_layer_names: Collection[str] | None = None,
        disallowed_layer_names: Collection[str] = (),
        allow_recompute_mask: bool = False,
        custom_layer_dict: _NamesByType = MappingProxyType({}),
        allow_permutation: bool = True,
    ) -> None:
        """Give each eligible weight a mask, as a buffer. Load a checkpoint after this, not before.

        Args:
            mask_calculator: a pattern of `create_mask`, or a function from a weight to its mask.
            allow_recompute_mask: keep the pruned values, in a second buffer on the CPU.
            custom_layer_dict: further types of module, with the names of their weights.
            allow_permutation: has no effect.
        """
        _require(ASP._parameters is None, "ASP has a model already; it serves one in a process.")
        if isinstance(mask_calculator, str):
            mask_calculator = partial(mask_for, pattern=mask_calculator)
            mask_calculator(Tensor())  # refuses an unknown pattern now
        names_by_type = {**_WEIGHTS, **custom_layer_dict}
        for kind in whitelist:
            _require(
                issubclass(kind, tuple(names_by_type)),
                f"ASP does not know the weights of {kind}; name them in custom_layer_dict.",
            )
        modules: dict[str, Any] = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, (*whitelist, *custom_layer_dict))
            and name not in disallowed_layer_names
            and (allowed_layer_names is None or name in allowed_layer_names)
        }
        ASP._calculator, ASP._verbosity, ASP._parameters = mask_calculator, verbosity, []
        for parameter in _trained_weights(modules, names_by_type):
            shape = parameter.weight.shape
            if len(shape) < 2 or 0 in shape or shape[0] % 8 or shape[1] % 16:
                _say(1, f"{parameter} stays dense: its sizes must be multiples of 8 and 16")
                continue
            _say(3, f"{parameter} will be pruned")
            parameter.add_buffers(allow_recompute_mask)
            ASP._parameters.append(parameter)

    @classmethod
    def already_init_asp_model(cls) -> bool:
        return ASP._parameters is not None

    @classmethod
    def init_optimizer_for_pruning(cls, optimizer: Any) -> None:
        """Make the optimizer's `step` keep pruned weights at zero."""
        _require(
            not ASP._has_optimizer, "ASP has an optimizer already; it serves one in a process."
        )
        mask_steps(optimizer, _initialized())
        ASP._has_optimizer = True

    @classmethod
    def compute_sparse_masks(cls) -> None:
        """Choose the masks and zero the weights outside them, after restoring any pruned ones."""
        _restore(parameters := _initialized())
        for parameter in parameters:
            parameter.prune(ASP._calculator)
            _say(2, f"{parameter} is {1 - parameter.density:.0%} sparse")

    @classmethod
    def restore_pruned_weights(cls) -> None:
        """Add the pruned values back and fill the masks."""
        _restore(ASP._parameters or [])

    @classmethod
    def is_sparsity_enabled(cls) -> bool:
        densities = [parameter.density for parameter in ASP._parameters or ()]
        if all(density == 1 for density in densities):
            return False
        _require(max(densities) <= 0.5, "Only some masks are sparse; call compute_sparse_masks.")
        return True

    @classmethod
    def prune_trained_model(cls, model: nn.Module, optimizer: Any) -> None:
        """Prune a model's linear, 2-D convolution and attention layers, ready for retraining."""
        whitelist = [nn.Linear, nn.Conv2d, nn.MultiheadAttention]
        cls.init_model_for_pruning(model, verbosity=2, whitelist=whitelist)
        cls.init_optimizer_for_pruning(optimizer)
        cls.compute_sparse_masks()


def _trained_weights(
    modules: Mapping[str, nn.Module], names_by_type: _NamesByType
) -> Iterator[MaskedParameter]:
    for module_name, module in modules.items():
        names = next(names_by_type[kind] for kind in type(module).mro() if kind in names_by_type)
        for name, weight in module.named_parameters(recurse=False):
            if name in names and weight.requires_grad:
                yield MaskedParameter(module_name, module, name)


def _restore(parameters: list[MaskedParameter]) -> None:
    pruned = [parameter for parameter in parameters if parameter.density < 1]
    _require(
        all(parameter.pruned_values is not None for parameter in pruned),
        "The pruned values are gone; pass allow_recompute_mask=True to init_model_for_pruning.",
    )
    for parameter in pruned:
        parameter.restore()


def _initialized() -> list[MaskedParameter]:
    if ASP._parameters is None:
        raise AssertionError("Call ASP.init_model_for_pruning first.")
    return ASP._parameters


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _say(verbosity: int, message: str) -> None:
    if ASP._verbosity >= verbosity:
        print(f"[ASP] {message}")
