"""The base of every section of a config, which rejects unknown keys."""

import difflib
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
Probability = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key), cls.model_fields, n=1)
                hint = (
                    f"Did you mean {close[0]!r}?"
                    if close
                    else f"Use {', '.join(cls.model_fields)}."
                )
                raise ValueError(f"unknown key {key!r}. {hint}")
        return values
