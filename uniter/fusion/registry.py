"""Fusions by name."""

import inspect
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from uniter.errors import UniterError
from uniter.fusion import mixtures, mldl, mro
from uniter.fusion.base import Fusion
from uniter.fusion.concat import Concat
from uniter.fusion.gmu import GatedMultimodalUnit
from uniter.fusion.linear_sum import LinearSum
from uniter.fusion.lmf import LowRankFusion
from uniter.fusion.single import Single
from uniter.fusion.tfn import TensorFusion

FUSIONS: dict[str, type[Fusion]] = {
    "single": Single,
    "concat": Concat,
    "linear_sum": LinearSum,
    "gmu": GatedMultimodalUnit,
    "tfn": TensorFusion,
    "lmf": LowRankFusion,
    "mldl": mldl.LabelDistributionFusion,
    "mldl_early": mldl.EarlyLabelDistributionFusion,
    "mldl_late": mldl.LateLabelDistributionFusion,
    "average_probability": mixtures.AverageProbability,
    "moe_tied": mixtures.TiedMixtureOfExperts,
    "moe_untied": mixtures.UntiedMixtureOfExperts,
    "joint": mro.JointTraining,
    "mro": mro.ResidualOptimisation,
    "smro": mro.SequentialResidualOptimisation,
}


def build_fusion(name: str, input_dims: Sequence[int], output_dim: int, **options: Any) -> Fusion:
    """Options are checked against, and converted to, the types that the fusion declares."""
    method = find_fusion(name)
    parameters = list(inspect.signature(method, eval_str=True).parameters.values())[2:]
    types = {p.name: Any if p.annotation is p.empty else p.annotation for p in parameters}
    for key, value in options.items():
        if key not in types:
            choices = f"Use {', '.join(types)}." if types else "It has none."
            raise UniterError(f"The fusion {name!r} has no option {key!r}. {choices}")
        try:
            options[key] = TypeAdapter(types[key]).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise UniterError(f"The fusion {name!r} got {key}={value!r}. {problem}.") from error
    return method(input_dims, output_dim, **options)


def find_fusion(name: str, kind: type[Fusion] = Fusion) -> type[Fusion]:
    choices = {key: method for key, method in FUSIONS.items() if issubclass(method, kind)}
    if name not in choices:
        problem = "cannot be used here" if name in FUSIONS else "does not exist"
        raise UniterError(f"The fusion {name!r} {problem}. Use {', '.join(choices)}.")
    return choices[name]
