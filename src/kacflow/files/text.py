"""Reading files of bounded size. Text is UTF-8, unless the user names another encoding."""

from pathlib import Path

from kacflow.errors import InputError

ENCODING_ADVICE = (
    "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16. In a "
    "problem file and in Hints, that is `encoding`."
)


def read_text(
    path: Path, max_bytes: int, encoding: str | None = None, advice: str = ENCODING_ADVICE
) -> str:
    """Return a file's text, without a byte-order mark and with Unix line ends.

    If it cannot be decoded, the `InputError` ends with `advice`.
    """
    content = read_bytes(path, max_bytes)
    encoding = encoding or "UTF-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as fault:
        line = content.count(b"\n", 0, fault.start) + 1
        raise InputError(
            f"{path} is not {encoding} text: line {line} has the byte "
            f"0x{fault.object[fault.start]:02x}. {advice}"
        ) from fault
    except (LookupError, ValueError) as fault:
        raise InputError(f"Cannot read {path} in the encoding '{encoding}': {fault}.") from fault
    if "\0" in (text := text.removeprefix("\ufeff").rstrip("\0")):
        raise InputError(f"{path} is not {encoding} text: it has zero bytes. {advice}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return a file's content, or raise `InputError` if it is unreadable or too large."""
    try:
        with path.open("rb") as stream:
            content = stream.read(max_bytes + 1)
    except OSError as fault:
        raise InputError(f"Cannot read {path}: {fault.strerror}.") from fault
    if len(content) > max_bytes:
        raise InputError(f"{path} is past the limit of {max_bytes // 2**20} MiB.")
    return content
