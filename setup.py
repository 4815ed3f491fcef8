"""pyproject.toml has all other settings. It cannot find packages in folders that are installed under another name."""

from setuptools import find_packages, setup

# Users have folders named conf and plugins, so ours are installed inside runner.
FOLDERS = {"runner": "runner", "runner.conf": "conf", "runner.plugins": "plugins"}

setup(
    package_dir=FOLDERS,
    packages=[*FOLDERS, *(f"{name}.{inner}" for name, folder in FOLDERS.items() for inner in find_packages(folder))],
)
