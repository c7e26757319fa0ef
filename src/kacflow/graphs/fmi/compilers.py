"""Compiling an FMU's sources: for every common platform by Zig, or for this one by its own `cc`."""

import os
import shlex
import shutil
import struct
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from kacflow.cores import thread_map
from kacflow.errors import InputError

EXTRA = 'pip install "kacflow[fmu]"'

# Zig's targets, by the folder and the suffix that FMI 2 gives their binary. The C library is old
# enough for any Linux that a simulator runs on.
_TARGETS = {
    ("win64", ".dll"): ["x86_64-windows-gnu"],
    ("linux64", ".so"): ["x86_64-linux-gnu.2.17"],
    ("darwin64", ".dylib"): ["x86_64-macos.11.0", "aarch64-macos.11.0"],
}
_FLAGS = ["-std=c99", "-O2", "-fno-math-errno", "-shared", "-fPIC", "-fvisibility=hidden", "-s"]
_PAGE_BITS = 14  # a Mac's binaries start on pages of 16 kB


def has_zig() -> bool:
    """Return whether the cross-compiler is installed."""
    return find_spec("ziglang") is not None


def check_tools() -> None:
    """Raise `InputError` unless the FMI headers and a compiler are installed."""
    if find_spec("fmpy") is None:
        raise InputError(f"An FMU needs FMPy and a C compiler. Get both with: {EXTRA}")
    if not (has_zig() or _own_compiler()):
        raise InputError(f"An FMU needs a C compiler, and none was found. Get one with: {EXTRA}")


def compile_binaries(source: Path, identifier: str, scratch: Path) -> dict[str, bytes]:
    """Return each shared library by its path in the FMU. `scratch` is a folder to work in."""
    import fmpy

    headers = Path(fmpy.__file__).parent / "c-code"

    def build(command: list[str], folder: str, suffix: str) -> bytes:
        output = scratch / folder / f"{identifier}{suffix}"
        output.parent.mkdir()
        arguments = [*command, *_FLAGS, f"-I{headers}", str(source), "-o", str(output), "-lm"]
        done = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise InputError(f"{shlex.join(command)} failed:\n{done.stderr.strip()[-2000:]}")
        return output.read_bytes()

    if not has_zig():
        suffix = fmpy.sharedLibraryExtension
        binary = build(_own_compiler(), fmpy.platform, suffix)
        return {f"binaries/{fmpy.platform}/{identifier}{suffix}": binary}

    def cross_build(job: tuple[str, str]) -> bytes:
        return build([sys.executable, "-m", "ziglang", "cc", "-target", job[0]], *job)

    jobs = [(target, suffix) for (_, suffix), targets in _TARGETS.items() for target in targets]
    built = dict(zip(jobs, thread_map(cross_build, jobs), strict=True))
    return {
        f"binaries/{folder}/{identifier}{suffix}": _universal([built[t, suffix] for t in targets])
        for (folder, suffix), targets in _TARGETS.items()
    }


def _own_compiler() -> list[str]:
    """Return the command of a compiler that takes GCC's options, or nothing."""
    named = [shlex.split(os.environ.get("CC", "")), ["cc"], ["gcc"], ["clang"]]
    return next((command for command in named if command and shutil.which(command[0])), [])


def _universal(binaries: list[bytes]) -> bytes:
    """Join Mach-O files for several processors, since FMI 2 has one folder for every Mac."""
    if len(binaries) == 1:
        return binaries[0]
    page, header, body = 2**_PAGE_BITS, struct.pack(">II", 0xCAFEBABE, len(binaries)), b""
    for binary in binaries:
        body += bytes(-len(body) % page)
        processor = struct.unpack_from("<II", binary, 4)
        header += struct.pack(">5I", *processor, page + len(body), len(binary), _PAGE_BITS)
        body += binary
    return header.ljust(page, b"\0") + body
