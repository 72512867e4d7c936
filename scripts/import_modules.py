"""Imports every module of the package, and fails at the first import error.

python -m scripts.import_modules
"""

import importlib
import platform
from pathlib import Path

import jax

REPOSITORY_DIRECTORY = Path(__file__).parent.parent


def main() -> None:
    source_paths = sorted(REPOSITORY_DIRECTORY.glob("dsjax/**/*.py"))
    for source_path in source_paths:
        module_name = ".".join(source_path.relative_to(REPOSITORY_DIRECTORY).with_suffix("").parts)
        importlib.import_module(module_name.removesuffix(".__init__"))
    print(f"Imported {len(source_paths)} modules on Python {platform.python_version()} with JAX {jax.__version__}")


if __name__ == "__main__":
    main()
