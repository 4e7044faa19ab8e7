"""The config files that ship with uniter."""

from pathlib import Path

from uniter.errors import UniterError

# The wheel holds `configs/` inside the package; a checkout holds it beside the package.
_PACKAGE = Path(__file__).parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def find_config(kind: str, name: str | Path) -> Path:
    """The file `name` if there is one, else the preset of that name in `configs/<kind>/`."""
    if Path(name).is_file():
        return Path(name)
    presets = {path.stem: path for path in sorted((CONFIGS / kind).iterdir())}
    if str(name) not in presets:
        alike = [preset for preset in presets if preset.startswith(f"{name}-")]
        choices = f"Use {' or '.join(alike)}" if alike else f"The presets are {', '.join(presets)}"
        raise UniterError(f"{name} is neither a file nor a {kind} preset. {choices}.")
    return presets[str(name)]
