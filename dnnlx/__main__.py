"""The `dnnlx` command."""

import argparse
import sys
from collections.abc import Sequence

from . import __version__, _demo, show_config
from ._core.arrays import gpu_package


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dnnlx", description="Fast, exact deep-learning kernels for NumPy arrays.")
    parser.add_argument("--version", action="version", version=f"dnnlx {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the versions, instruction set and thread count in use, and the GPUs")
    commands.add_parser("demo", help="run each family of kernels, check it against the reference and print its speed")
    if parser.parse_args(argv).command == "demo":
        return 0 if _demo.run() else 1
    show_config()
    for device, name in gpu_package().devices().items():
        print(f"{device:<17}{name}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
