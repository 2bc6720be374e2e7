"""What pyproject.toml cannot say."""

import sys
import sysconfig

from setuptools import Extension, find_packages, setup

# The stable ABI has buffers from Python 3.11 on, so one wheel serves all those with a GIL.
STABLE_ABI = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")

KERNEL = [
    Extension(
        name,
        [f"{name.replace('.', '/')}.c"],
        optional=True,  # Without a compiler, NumPy does its work.
        py_limited_api=STABLE_ABI,
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
        extra_compile_args=["-O3"],
    )
    for name in ("shardfmt.batch._kernel", "shardfmt.plan._best_fit")
]

# `converters/` installs as `shardfmt.converters`. A link of that name serves mypy and checkouts,
# but a source distribution has none.
CORE = find_packages(include=["shardfmt", "shardfmt.*"], exclude=["shardfmt.converters*"])
CONVERTERS = [f"shardfmt.{name}" for name in find_packages(include=["converters", "converters.*"])]

setup(
    packages=[*CORE, *CONVERTERS],
    package_dir={"shardfmt": "shardfmt", "shardfmt.converters": "converters"},
    ext_modules=KERNEL,
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
