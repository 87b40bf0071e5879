"""Say where this interpreter keeps things, and where the named modules would be imported from."""

import importlib.util
import json
import os
import sys
import sysconfig


def locate(name: str) -> "str | None":
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    # A bare folder of that name is an empty namespace package, not an installation.
    return spec.origin if spec and spec.has_location else None


try:
    libc = os.confstr("CS_GNU_LIBC_VERSION")
except (AttributeError, ValueError, OSError):
    libc = None

layout = {
    "version": ".".join(map(str, sys.version_info[:3])),
    "prefix": sys.prefix,
    "path": sys.path,
    "include": sysconfig.get_path("include"),
    "scripts": sysconfig.get_path("scripts"),
    "site_packages": sysconfig.get_path("platlib"),
    "extension_suffix": sysconfig.get_config_var("EXT_SUFFIX"),
    "libc": libc,
    "modules": {name: locate(name) for name in sys.argv[1:]},
}
print("\n@apexjit " + json.dumps(layout))
