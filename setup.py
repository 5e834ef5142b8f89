"""Installs the four top-level source folders under the `distrl` namespace."""

from setuptools import find_packages, setup

FOLDERS = ("dsl", "compiler", "runtime", "cli")

setup(
    package_dir={f"distrl.{folder}": folder for folder in FOLDERS},
    packages=[f"distrl.{name}" for name in find_packages() if name.split(".")[0] in FOLDERS],
    package_data={
        "": ["py.typed", "*.lark", "*.toml", "*.json", "*.jsonl", "*.dsl", "*.md", "*.template", "*.c", "*.h"],
        "distrl.cli.reporting": ["assets/*"],
    },
)
