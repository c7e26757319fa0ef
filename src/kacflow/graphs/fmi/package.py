"""The FMU itself: a zip file of the description, the sources and their binaries."""

import hashlib
import re
import tempfile
import uuid
import zipfile
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import jinja2

from kacflow.graphs.fmi.compilers import compile_binaries
from kacflow.graphs.fmi.interface import CoSimulation
from kacflow.graphs.fmi.source import model_header

_STRUCTURED_NAME = re.compile(r"[A-Za-z_]\w*(\[\d+\])?", re.ASCII)


def write_fmu(model: CoSimulation, name: str, path: Path) -> list[str]:
    """Write an FMI 2.0 co-simulation FMU, and return the platforms that it has binaries for.

    Args:
        model: What it is to run.
        name: What importers call it. Whatever cannot be in a C identifier is replaced.
        path: The file to write.

    Raises:
        InputError: If the compiler fails.
    """
    identifier = re.sub(r"^(?![A-Za-z])", "model_", re.sub(r"\W", "_", name, flags=re.ASCII))
    header, own = model_header(model), files(__package__)
    names = [each.name for each in model.parameters + model.inputs + model.outputs]
    digest = hashlib.sha256(repr((header, names)).encode()).digest()
    guid = f"{{{uuid.UUID(bytes=digest[:16])}}}"
    sources = {
        "fmi2.c": (own / "fmi2.c").read_bytes(),
        "model.h": f'/* Written by kacflow. */\n#define GUID "{guid}"\n{header}'.encode(),
    }
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    description = environment.from_string((own / "description.xml").read_text("utf-8")).render(
        model=model,
        identifier=identifier,
        guid=guid,
        version=version("kacflow"),
        convention="structured" if all(map(_STRUCTURED_NAME.fullmatch, names)) else "flat",
    )
    with tempfile.TemporaryDirectory() as folder:
        for file, text in sources.items():
            Path(folder, file).write_bytes(text)
        binaries = compile_binaries(Path(folder, "fmi2.c"), identifier, Path(folder))
    members = {"modelDescription.xml": description.encode(), **binaries}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in (members | {f"sources/{f}": s for f, s in sources.items()}).items():
            archive.writestr(member, content)
    return [member.split("/")[1] for member in binaries]
