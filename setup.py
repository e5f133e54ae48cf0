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
from setuptools.modified import newer_group

XBYAK = Path("include/xbyak")
XBYAK_PACKAGE = "xbyak==7.37"
XBYAK_SHA256 = "6c417607ce20f1df900509f91bb52390e75e9f1287649502849b95566a1df2de"
JIT_MODULE = "dnnlx._core.dnnlx_jit"
JOBS = os.cpu_count() or 1

FLAGS = ["-std=c++17", "-g0", "-O2", "-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=off", "-MMD"]
PORTABLE_FLAGS = ["-O3", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]  # SIMD hints only: no runtime
MACROS = [("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"), ("CYTHON_CLINE_IN_TRACEBACK", "0")]
DIRECTIVES = {"language_level": 3, "cdivision": True, "auto_pickle": False, "annotation_typing": False}


async def fetch_xbyak(scratch: Path) -> None:
    """The checksum picks the package, so neither a solver nor a later rebuild of it has a say."""
    import rattler

    # The package holds headers only, so its Linux build serves any host.
    gateway = rattler.Gateway(cache_dir=scratch / "index")
    found = await gateway.query(["conda-forge"], ["linux-64"], [XBYAK_PACKAGE], recursive=False)
    records = [record for channel in found for record in channel if record.sha256.hex() == XBYAK_SHA256]
    if not records:
        raise LookupError("no package has the expected checksum")
    await rattler.install(records, scratch / "prefix", cache_dir=scratch / "packages", show_progress=False)
    shutil.copytree(scratch / "prefix/include/xbyak", XBYAK, dirs_exist_ok=True)
    shutil.copy(next(scratch.glob("packages/xbyak*/info/licenses/COPYRIGHT")), XBYAK)


def vendor_xbyak() -> None:
    if (XBYAK / "xbyak.h").exists():
        return
    try:
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(fetch_xbyak(Path(scratch)))
    except Exception as error:
        raise SystemExit(
            f"Cannot fetch {XBYAK_PACKAGE} from conda-forge ({error}); put its headers and COPYRIGHT in {XBYAK}/"
        ) from error


class BuildExtensions(build_ext):
    """Compiles the C++ layer and then the Cython modules: in parallel, and only what has changed."""

    def build_extensions(self) -> None:
        folders = ["", "portable", *(["x86"] if platform.machine() in ("x86_64", "AMD64") else [])]
        sources = [source for folder in folders for source in sorted(Path("dnnlx/_jit", folder).glob("*.cpp"))]
        translated = cythonize(self.extensions, build_dir="build/cython", nthreads=JOBS, compiler_directives=DIRECTIVES)
        with ThreadPoolExecutor(JOBS) as pool:
            objects = list(pool.map(self.compile_if_stale, sources))
        for extension, translation in zip(self.extensions, translated, strict=True):
            extension.sources = translation.sources
            extension.extra_objects = objects if extension.name == JIT_MODULE else []
            extension.depends = [*self.inputs(translation.sources[0]), *extension.extra_objects]
        self.parallel = JOBS
        super().build_extensions()

    def object_of(self, source: Path | str) -> Path:
        return Path(*self.compiler.object_filenames([str(source)], output_dir=self.build_temp))

    def inputs(self, source: Path | str) -> list[str]:
        """The files that the last compilation read, from the rule that -MMD wrote. A missing one means stale."""
        rule = self.object_of(source).with_suffix(".d")
        return rule.read_text().split(":", 1)[1].replace("\\", "").split() if rule.exists() else [str(rule)]

    def compile_if_stale(self, source: Path) -> str:
        target = self.object_of(source)
        if self.force or newer_group(self.inputs(source), target, missing="newer"):
            flags = FLAGS + PORTABLE_FLAGS * (source.parent.name == "portable")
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
    )


if __name__ == "__main__":
    vendor_xbyak()
    setup(
        ext_modules=[extension(source) for source in sorted(Path("dnnlx").rglob("*.pyx"))],
        cmdclass={"build_ext": BuildExtensions},
    )
