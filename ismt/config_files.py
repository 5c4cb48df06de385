"""Reading configs from files, command lines and checkpoints. Nothing read here is ever run."""

import ast
import difflib
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from ismt.config import default_config
from ismt.errors import UserError

PACKAGE = Path(__file__).parent
# A wheel holds the configs inside the package; a checkout has them beside it.
SHIPPED = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
# Unused keys that only Detectron2's git main has, and so puts in a run's config.yaml.
NEWER_KEYS = {
    "FLOAT32_PRECISION",
    "DATALOADER.REPEAT_SQRT",
    *(f"SOLVER.{key}" for key in ("BASE_LR_END", "NUM_DECAYS", "RESCALE_INTERVAL")),
    *(
        f"MODEL.ROI_BOX_HEAD.{key}"
        for key in ("USE_FED_LOSS", "USE_SIGMOID_CE", "FED_LOSS_FREQ_WEIGHT_POWER", "FED_LOSS_NUM_CLASSES")
    ),
}


def load_config(file: str | Path, overrides: Sequence[str] = ()) -> CfgNode:
    """The defaults, then a file or a shipped config such as small/ismt.yaml, then KEY VALUE pairs."""
    path = find_config(Path(file))
    cfg = default_config()
    cfg.ISMT.NAME = path.stem
    try:
        settings = dict(flatten(CfgNode.load_yaml_with_base(str(path), allow_unsafe=False)))
    except (yaml.YAMLError, AttributeError, AssertionError, TypeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not a config of plain YAML settings: {' '.join(str(error).split())}") from error
    except FileNotFoundError as error:
        raise UserError(f"The _BASE_ of {path} is missing: {error.filename}") from error
    try:
        for key, value in settings.items():
            if key not in NEWER_KEYS:
                set_key(cfg, key, value)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    apply_overrides(cfg, overrides)
    return cfg


def find_config(path: Path) -> Path:
    for candidate in (path, SHIPPED / path, SHIPPED.parent / path):
        if candidate.is_file():
            return candidate
    raise UserError(f"There is no config file {path}. The shipped ones are in {SHIPPED}.")


def apply_overrides(cfg: CfgNode, overrides: Sequence[str]) -> None:
    if flags := [word for word in overrides if word.startswith("--")]:
        raise UserError(f"{flags[0]} must come before the KEY VALUE pairs.")
    if len(overrides) % 2:
        raise UserError(f"Settings come in KEY VALUE pairs, but got: {' '.join(overrides)}")
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        set_key(cfg, key, value)


def stored_config(text: str) -> CfgNode:
    """A config that a run dumped, less any keys that this version of ISMT or Detectron2 lacks."""
    cfg = default_config()
    known = dict(flatten(cfg))
    try:
        settings = dict(flatten(yaml.safe_load(text)))
    except (yaml.YAMLError, AttributeError) as error:
        raise UserError("The config stored with these weights is not plain YAML.") from error
    for key, value in settings.items():
        if key in known:
            set_key(cfg, key, value)
    return cfg


def flatten(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def get_key(cfg: CfgNode, key: str) -> Any:
    try:
        return reduce(lambda node, name: node[name], key.split("."), cfg)
    except (KeyError, TypeError):
        close = difflib.get_close_matches(key.upper(), dict(flatten(cfg)), n=1, cutoff=0.8)
        raise UserError(f"There is no setting {key}." + (f" Did you mean {close[0]}?" if close else "")) from None


def set_key(cfg: CfgNode, key: str, value: Any) -> None:
    """Set a value, or its text, as the type that the key has: 2 does for 2.0, and one item for a tuple."""
    current = get_key(cfg, key)
    kind = type(current)
    if isinstance(value, str) and kind is not str:
        value = parse(value)
    if kind in (tuple, list):
        value = kind(value if isinstance(value, tuple | list) else [] if value == "" else [value])
    elif kind is float and type(value) is int:
        value = float(value)
    if current is not None and type(value) is not kind:
        raise UserError(f"{key} takes {'sub-keys' if kind is CfgNode else f'a value like {current!r}'}, not {value!r}.")
    parent, _, name = key.rpartition(".")
    (get_key(cfg, parent) if parent else cfg)[name] = value


def parse(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError):
        return text
