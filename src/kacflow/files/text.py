"""Text files, in the encodings that editors, loggers and spreadsheets save."""

from pathlib import Path

from charset_normalizer import from_bytes

from kacflow.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: Path, most_bytes: int) -> str:
    return decoded(read_bytes(path, most_bytes), path)


def read_bytes(path: Path, most_bytes: int) -> bytes:
    try:
        with path.open("rb") as stream:
            content = stream.read(most_bytes + 1)
    except OSError as fault:
        raise InputError(f"Cannot read {path}: {fault.strerror}.") from fault
    if len(content) > most_bytes:
        raise InputError(f"{path} is past the limit of {most_bytes // 2**20} MiB.")
    return content


def decoded(content: bytes, path: Path) -> str:
    text = from_bytes(content, cp_isolation=_ENCODINGS, threshold=1).best()
    if text is None:
        raise InputError(f"{path} is not text. Save it as UTF-8.")
    return "\n".join(str(text).lstrip("\ufeff").splitlines())
