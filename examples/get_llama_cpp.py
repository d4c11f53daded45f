"""Install conda-forge's llama.cpp into a folder: get_llama_cpp.py FOLDER [==VERSION [BUILD]].

Needs py-rattler. The solver takes a CUDA build where it finds a driver, or CONDA_OVERRIDE_CUDA.
"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import VirtualPackage, VirtualPackageOverrides, install, solve


async def install_build(folder: Path, spec: str) -> None:
    machine = VirtualPackage.detect(VirtualPackageOverrides.from_env())
    records = await solve(["conda-forge"], [spec], virtual_packages=machine)
    await install(records, folder, show_progress=sys.stderr.isatty())


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    folder = Path(sys.argv[1]).resolve()
    try:
        asyncio.run(install_build(folder, " ".join(["llama.cpp", *sys.argv[2:]])))
    except Exception as error:  # rattler's errors share no base class
        sys.exit(
            f"Cannot install llama.cpp: {error}\nCheck the network, or put llama-server on PATH."
        )
    (folder / ".complete").touch()
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down


if __name__ == "__main__":
    main()
