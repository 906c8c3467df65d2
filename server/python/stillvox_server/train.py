"""The entry point of stillvox-train, which pip installs even without the extra that it needs."""

import importlib


def main() -> None:
    try:
        importlib.import_module("stillvox_models.train").main()
    except ModuleNotFoundError as error:
        raise SystemExit(
            f"error: training needs {error.name}; install stillvox-server with the extra [train]"
        ) from None
