"""Builds the native modules with CMake. CMakeLists.txt alone lists their sources and flags."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        destination = Path(self.get_ext_fullpath("pdavi_fast._cpu")).parent.resolve()
        options = [
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={destination}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        source = Path(__file__).parent
        subprocess.run(["cmake", "--fresh", "-G", "Ninja", "-S", source, "-B", self.build_temp, *options], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(
    ext_modules=[Extension("pdavi_fast._cpu", []), Extension("pdavi_fast._cuda", [], optional=True)],
    cmdclass={"build_ext": CMakeBuild},
)
