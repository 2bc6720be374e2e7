"""What pyproject.toml cannot say."""

from setuptools import find_packages, setup

# `converters/` installs as `shardfmt.converters`. The link of that name serves mypy and checkouts.
setup(
    packages=find_packages(include=["shardfmt", "shardfmt.*"]),
    package_dir={"shardfmt": "shardfmt", "shardfmt.converters": "converters"},
)
