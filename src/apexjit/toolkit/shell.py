"""Settings as text that a shell can evaluate."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

SHELLS = ("bash", "zsh", "fish")


@dataclass(frozen=True)
class Settings:
    """Variables to set, and folders to put at the front of search paths such as PATH."""

    values: Mapping[str, str]
    prepended: Mapping[str, Sequence[Path]] = field(default_factory=dict)

    def resolved(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return the value that each variable takes, on top of `environ`."""
        resolved = dict(self.values)
        for name, folders in self.prepended.items():
            rest = environ[name].split(os.pathsep) if environ.get(name) else []
            resolved[name] = os.pathsep.join(dict.fromkeys([*map(str, folders), *rest]))
        return resolved

    def script(self, shell: str) -> str:
        """Return commands for `shell`. Search paths are extended when the commands run."""
        if shell == "fish":
            lines = [f"set -gx {name} {_fish_quote(value)};" for name, value in self.values.items()]
            for name, folders in self.prepended.items():
                front = " ".join(_fish_quote(str(folder)) for folder in folders)
                lines.append(f"set -gx {name} {front} ${name};")
        else:
            lines = [f"export {name}={shlex.quote(value)};" for name, value in self.values.items()]
            for name, folders in self.prepended.items():
                front = shlex.quote(os.pathsep.join(map(str, folders)))
                # A trailing colon would add the working directory to the search path.
                lines.append(f'export {name}={front}"${{{name}:+:${name}}}";')
        return "\n".join(lines)


def login_shell() -> str:
    name = Path(os.environ.get("SHELL", "")).name
    return name if name in SHELLS else "bash"


def _fish_quote(text: str) -> str:
    """Unlike other shells, fish reads backslashes inside single quotes."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"
