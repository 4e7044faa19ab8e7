"""The table of fusions by name, and how a fusion is built from its name and options."""

import inspect
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from uniter.errors import UniterError
from uniter.fusion.base import Fusion

FUSIONS: dict[str, type[Fusion]] = {}  # the package's __init__.py adds the built-in ones


def build_fusion(name: str, input_dims: Sequence[int], output_dim: int, **options: Any) -> Fusion:
    """Build a fusion, after converting its options to the types that its `__init__` declares."""
    fusion_class = find_fusion(name)
    parameters = list(inspect.signature(fusion_class, eval_str=True).parameters.values())[2:]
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
    return fusion_class(input_dims, output_dim, **options)


def find_fusion(name: str, base: type[Fusion] = Fusion) -> type[Fusion]:
    """Return the class registered as `name`, which must be a subclass of `base`."""
    choices = [key for key, fusion_class in FUSIONS.items() if issubclass(fusion_class, base)]
    if name not in choices:
        problem = "cannot be used here" if name in FUSIONS else "does not exist"
        raise UniterError(f"The fusion {name!r} {problem}. Use {', '.join(choices)}.")
    return FUSIONS[name]
