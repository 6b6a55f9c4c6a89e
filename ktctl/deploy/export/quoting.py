"""Making any text stay text in each format."""

import hashlib
import re

_PLAIN_WORD = re.compile(r"[\w@+=:,./-]+", re.ASCII)
_LABEL_LENGTH = 48  # Kubernetes allows 63, and we add endings


def yaml_string(value: object) -> str:
    """Double-quoted ASCII. JSON's spelling will not do: YAML parsers refuse its surrogate pairs."""

    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        return (
            f"\\{match[0]}" if match[0] in '"\\' else f"\\u{code:04x}" if code < 1 << 16 else f"\\U{code:08x}"
        )

    return '"' + re.sub(r'[^ -~]|["\\]', escape, str(value)) + '"'


def without_interpolation(value: object) -> str:
    """For Compose, and for systemd's command lines."""
    return str(value).replace("$", "$$")


def systemd_word(value: object) -> str:
    text = str(value)
    if _PLAIN_WORD.fullmatch(text):
        return text
    return (
        '"'
        + re.sub(r'[\x00-\x1f\x7f"\\]', lambda match: f"\\x{ord(match[0]):02x}", text).replace("%", "%%")
        + '"'
    )


def dns_label(name: str) -> str:
    """A name that every format takes. One that had to change gets a digest, so that two stay two."""
    label = re.sub(r"[^a-z0-9]+", "-", name.lower())[:_LABEL_LENGTH].strip("-")
    if label == name and label[0].isalpha():
        return label
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return "-".join(
        filter(None, ["" if label[:1].isalpha() else "model", label[: _LABEL_LENGTH - 13].strip("-"), digest])
    )
