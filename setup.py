"""Maps the four top-level source directories into the one installed package, `axolotl_jax`."""

from setuptools import find_packages, setup

PACKAGE_DIRECTORIES = {
    "axolotl_jax": "axolotl_jax",
    "axolotl_jax.configs": "configs",
    "axolotl_jax.data_pipeline": "data_pipeline",
    "axolotl_jax.eval": "eval",
}

packages = set(PACKAGE_DIRECTORIES)
for package, directory in PACKAGE_DIRECTORIES.items():
    packages.update(f"{package}.{child}" for child in find_packages(directory))

setup(package_dir=PACKAGE_DIRECTORIES, packages=sorted(packages))
