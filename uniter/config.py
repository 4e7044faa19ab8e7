"""The parts of every config: sections that reject unknown keys, paths and URLs, and presets."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from uniter.errors import UniterError

URL_KEYS = ("examples", "features")

_SCHEME = r"(?:^|(?<=::))([a-z][a-z0-9+]+):/"
_SECRETS = r"(?<=://)[^/\s]*@|(?<=://)[^/\s:]*:(?!\d*/|:)[^@\s]*@|\?\S*"


@dataclass(frozen=True, repr=False)
class Url:
    """An address for fsspec. As text it has no user, password or query, which may hold a token."""

    address: str

    def __repr__(self) -> str:
        return re.sub(_SECRETS, "", self.address)

    def __truediv__(self, name: str) -> "Url":
        # In a chain, such as zip://store::s3://bucket/a.zip, the innermost path comes first.
        chain = r"((?:\w+::)*[^:]+://)((?:(?!::)[^?])*)(.*)"
        scheme, path, rest = re.split(chain, self.address)[1:4]
        return Url(f"{scheme}{path.rstrip('/')}/{name}{rest}")

    @property
    def name(self) -> str:
        inner = str(self).partition("://")[2].partition("::")[0]
        return inner.rstrip("/").rpartition("/")[2]

    def without_secrets(self, message: str) -> str:
        """Return `message` without any part of this address's credentials."""
        secrets = " ".join(re.findall(_SECRETS, self.address))
        parts = re.findall(r"[^:@?&= ]{4,}", f"{secrets} {unquote(secrets)}")
        message = re.sub(_SECRETS, "", message)
        for part in sorted(parts, key=len, reverse=True):
            message = message.replace(part, "***")
        return message


def locate(place: Path | Url | str) -> Path | Url:
    """Return a path or a URL. A URL is recognised even after `Path` has merged its slashes."""
    if isinstance(place, Url):
        return place
    if not re.match(rf"(\w+::)*{_SCHEME}", text := str(place)):
        return Path(place)
    text = re.sub(rf"{_SCHEME}(?!/)", lambda m: m[0] + ("//" if m[1] == "file" else "/"), text)
    return Url(text)


def _path_or_url(value: Any, as_path: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    if not (isinstance(value, str | Path | Url) and isinstance(url := locate(value), Url)):
        return as_path(str(value) if isinstance(value, int | float) else value)
    if info.field_name not in URL_KEYS:
        raise ValueError(f"give a local path. Only {' and '.join(URL_KEYS)} can be URLs.")
    return url


# Under one of the `URL_KEYS`, this may also be a `Url`.
Location = Annotated[
    Path,
    AfterValidator(lambda path: path.expanduser().resolve()),
    WrapValidator(_path_or_url),
    PlainSerializer(lambda place, info: str(place) if info.mode_is_json() else place),
]
Probability = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    """A part of a config, which refuses unknown keys and ambiguous values."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in (known := cls.model_fields):
                close = difflib.get_close_matches(str(key), known, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"Use {', '.join(known)}."
                raise ValueError(f"unknown key {key!r}. {hint}")
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_written(cls, value: Any, info: ValidationInfo) -> Any:
        # pydantic would read true as the number 1, and ten thousand written "10.000" as ten.
        is_count = cls.model_fields[info.field_name or ""].annotation is int
        if is_count and isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.000", value):
            raise ValueError(f"{value} is unclear. Write {value[:-4]} or {value[:-4]}000.")
        return str(value).lower() if isinstance(value, bool) else value


# The wheel holds `configs/` inside the package; a checkout holds it beside the package.
_PACKAGE = Path(__file__).parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def find_config(kind: str, name: str | Path) -> Path:
    """Return the file `name` if there is one, or else that preset in `configs/<kind>/`."""
    if Path(name).is_file():
        return Path(name)
    presets = {path.stem: path for path in sorted((CONFIGS / kind).iterdir())}
    if str(name) not in presets:
        alike = [preset for preset in presets if preset.startswith(f"{name}-")]
        choices = f"Use {' or '.join(alike)}" if alike else f"The presets are {', '.join(presets)}"
        raise UniterError(f"{name} is neither a file nor a {kind} preset. {choices}.")
    return presets[str(name)]
