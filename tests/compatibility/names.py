"""The names that users' scripts and dashboards rely on, as plain values."""

import dataclasses
import importlib
import inspect
import io
import re
import subprocess
from contextlib import redirect_stdout, suppress
from unittest.mock import patch

COMMANDS = [
    "stillvox",
    "stillvox denoise",
    "stillvox models",
    "stillvox health",
    "stillvox-server",
    "stillvox-load",
    "stillvox-mrd",
    "python -m stillvox_models.train",
    *(
        f"python -m stillvox_models.import_model {kind}"
        for kind in ("monai", "unet", "torchscript", "aotinductor")
    ),
]
# Their values belong to one machine, model or version.
_OPEN_LABELS = {"device", "name", "model", "version", "le"}


def flags(bin_dir, command):
    """The flags and variables that a command's help lists."""
    program, *words = command.split()
    if program == "python":
        # In this process, which has already paid for importing torch.
        printed, arguments = io.StringIO(), [*words[1:], "--help"]
        with patch("sys.argv", arguments), redirect_stdout(printed), suppress(SystemExit):
            importlib.import_module(words[1]).main()
        text = printed.getvalue()
    else:
        text = subprocess.check_output([bin_dir / program, *words, "--help"], text=True)
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z0-9-]*|STILLVOX_\w+", text)))


def metrics(server):
    """Each series' name, alone and with each of its labels."""
    found = set()
    for sample in server.metrics():
        name = sample.partition("{")[0]
        found.add(name)
        for label, value in re.findall(r'(\w+)="([^"]*)"', sample):
            found.add(f"{name} {label}" if label in _OPEN_LABELS else f"{name} {label}={value}")
    return sorted(found)


def _parameters(function):
    """Each name with its default, and with its place if it can be given by place."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = place if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else None
        yield f"({parameter.name}) at {place}"
        if parameter.default is not parameter.empty:
            plain = isinstance(parameter.default, str | float | int | tuple | None)
            yield f"({parameter.name}) defaults to {parameter.default if plain else 'a value'}"


def _members(value):
    if inspect.isfunction(value):
        yield from _parameters(value)
    elif inspect.isclass(value):
        fields = getattr(value, "__annotations__", {})
        if dataclasses.is_dataclass(value):
            fields = [field.name for field in dataclasses.fields(value)]
        yield from (f".{field}" for field in fields if not field.startswith("_"))
        for name, member in inspect.getmembers(value):
            function = getattr(member, "fget", member)
            own = getattr(function, "__module__", None) or ""
            if own.startswith("stillvox") and (name == "__init__" or not name.startswith("_")):
                yield f".{name}"
                yield from (f".{name}{part}" for part in _members(function))


def python():
    """The public functions, classes, fields and arguments."""
    found = set()
    for module in map(importlib.import_module, ["stillvox", "stillvox.ops", "stillvox.nn"]):
        for name in module.__all__:
            parts = ["", *_members(getattr(module, name))]
            found |= {f"{module.__name__}.{name}{part}" for part in parts}
    return sorted(found)


def operators():
    """The schemas of the operators that docs/kernels.md calls through torch.ops."""
    import torch

    import stillvox_kernels  # noqa: F401

    names = ["group_norm_silu", "pack_conv3d", "fused_conv3d"]
    return {name: str(getattr(torch.ops.stillvox, name).default._schema) for name in names}
