"""Builds the extension modules, after fetching Xbyak's headers if they are missing."""

import asyncio
import os
import platform
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

XBYAK = Path("include/xbyak")
XBYAK_PACKAGE = "xbyak==7.37"
XBYAK_SHA256 = "6c417607ce20f1df900509f91bb52390e75e9f1287649502849b95566a1df2de"
JIT_MODULE = "dnnlx._core.dnnlx_jit"
JOBS = os.cpu_count() or 1

FLAGS = ["-std=c++17", "-g0", "-O2", "-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=off"]
PORTABLE_FLAGS = ["-O3", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]  # SIMD hints only: no runtime
MACROS = [("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"), ("CYTHON_CLINE_IN_TRACEBACK", "0")]
DIRECTIVES = {"language_level": 3, "cdivision": True, "auto_pickle": False, "annotation_typing": False}


async def fetch_xbyak() -> None:
    import rattler

    # The package holds headers only, so its Linux build serves any host.
    glibc = rattler.GenericVirtualPackage(
        rattler.PackageName("__glibc"), rattler.Version("2.28"), rattler.BuildString("0")
    )
    platforms = ["linux-64", "noarch"]
    records = await rattler.solve(["conda-forge"], [XBYAK_PACKAGE], platforms=platforms, virtual_packages=[glibc])
    (record,) = (r for r in records if r.name.normalized == "xbyak")
    if record.sha256.hex() != XBYAK_SHA256:
        raise ValueError(f"{record.file_name} has an unexpected checksum")
    with tempfile.TemporaryDirectory() as folder:
        prefix, cache = Path(folder, "prefix"), Path(folder, "cache")
        await rattler.install([record], prefix, cache_dir=cache, show_progress=False)
        shutil.copytree(prefix / "include/xbyak", XBYAK, dirs_exist_ok=True)
        shutil.copy(next(cache.glob("xbyak*/info/licenses/COPYRIGHT")), XBYAK)


def vendor_xbyak() -> None:
    if (XBYAK / "xbyak.h").exists():
        return
    try:
        asyncio.run(fetch_xbyak())
    except Exception as error:
        raise SystemExit(
            f"Cannot fetch {XBYAK_PACKAGE} from conda-forge ({error}); put its headers in {XBYAK}/"
        ) from error


class BuildExtensions(build_ext):
    """Compiles the C++ layer file by file, in parallel and only where it changed, then the Cython modules."""

    def build_extensions(self) -> None:
        folders = ["", "portable", *(["x86"] if platform.machine() in ("x86_64", "AMD64") else [])]
        sources = [source for folder in folders for source in sorted(Path("dnnlx/_jit", folder).glob("*.cpp"))]
        with ThreadPoolExecutor(JOBS) as pool:
            objects = list(pool.map(self.compile_if_stale, sources))
        (jit,) = (extension for extension in self.extensions if extension.name == JIT_MODULE)
        jit.extra_objects = objects
        jit.depends += objects
        self.parallel = JOBS
        super().build_extensions()

    def compile_if_stale(self, source: Path) -> str:
        (target,) = map(Path, self.compiler.object_filenames([str(source)], output_dir=self.build_temp))
        rule = target.with_suffix(".d")
        if target.exists() and rule.exists() and not self.force:
            inputs = [Path(word) for word in rule.read_text().split(":", 1)[1].split() if word != "\\"]
            if all(path.exists() and path.stat().st_mtime <= target.stat().st_mtime for path in inputs):
                return str(target)
        flags = [*FLAGS, *(PORTABLE_FLAGS if source.parent.name == "portable" else []), "-MMD", "-MF", str(rule)]
        self.compiler.compile([str(source)], self.build_temp, include_dirs=["include"], extra_postargs=flags)
        return str(target)


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        language="c++",
        include_dirs=["include", "dnnlx/include", numpy.get_include()],
        define_macros=MACROS,
        extra_compile_args=FLAGS,
        extra_link_args=["-pthread"],
        depends=[str(header) for header in sorted(Path("include/dnnlx").glob("*"))],
    )


if __name__ == "__main__":
    vendor_xbyak()
    extensions = [extension(source) for source in sorted(Path("dnnlx").rglob("*.pyx"))]
    setup(
        ext_modules=cythonize(extensions, build_dir="build/cython", nthreads=JOBS, compiler_directives=DIRECTIVES),
        cmdclass={"build_ext": BuildExtensions},
    )
