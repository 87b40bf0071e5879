"""Install packages from conda-forge, or the user's mirror of it, through py-rattler.

Needs the `conda` extra, so import this module only to download.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import rattler
import yaml

from apexjit.doctor.live.programs import Environ, matching, read
from apexjit.toolkit.errors import FetchError

CHANNEL = "conda-forge"
_logger = logging.getLogger(__name__)


def install(title: str, specs: Sequence[str], staged: Path, entry: Path, environ: Environ) -> None:
    """Install `specs` in `staged`, ready to run once that folder has become `entry`.

    rattler works in a child process: after an interruption its threads would go on writing into
    the folder that is being removed.
    """
    address = channel(environ)
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def work() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            asyncio.run(_install(address, specs, staged, entry, announce_size=sender.send))
        except Exception as error:  # rattler's many errors have no base class of their own.
            sender.send(FetchError(str(error).strip().partition("\n")[0]))

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    sender.close()
    try:
        with receiver, suppress(EOFError):
            while not isinstance(message := receiver.recv(), FetchError):
                _logger.info("Fetching %s from %s: %.0f MB", title, CHANNEL, message / 1e6)
            raise message
        child.join()
    finally:
        child.kill()
        child.join()
    if child.exitcode:
        raise FetchError(f"rattler ended with status {child.exitcode}")


async def _install(
    address: str,
    specs: Sequence[str],
    staged: Path,
    entry: Path,
    announce_size: Callable[[int], None],
) -> None:
    # Mirrors, proxies and credentials, as pixi and the other rattler tools share them.
    client = rattler.Client.from_config(rattler.Config.load_from_default_locations("pixi"))
    records = await rattler.solve(
        [address],
        specs,
        gateway=rattler.Gateway(cache_dir=staged.with_name("repodata"), client=client),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    if unhashed := [record.file_name for record in records if not (record.sha256 or record.md5)]:
        raise FetchError(f"the channel gives no hash to check {unhashed[0]} against")
    announce_size(sum(record.size or 0 for record in records))
    await rattler.install(
        records,
        target_prefix=staged,
        alternative_target_prefix=entry,
        cache_dir=staged.with_name("packages"),
        client=client,
        execute_link_scripts=False,
    )


def channel(environ: Environ) -> str:
    """Where conda's settings say that conda-forge is: its name, or the address of a mirror."""
    if chosen := environ.get("APEXJIT_CONDA_CHANNEL"):
        return chosen
    mirror = alias = None
    for file in _condarc_files(environ):
        try:
            settings = yaml.safe_load(os.path.expandvars(read(file))) or {}
            mirror = _mirror_in(settings) or mirror
            alias = settings.get("channel_alias") or alias
        except (yaml.YAMLError, AttributeError, TypeError) as error:
            raise FetchError(f"{file} does not hold valid conda settings") from error
    for tool in ("CONDA", "MAMBA"):
        mirror = _mirror_in({"channels": environ.get(f"{tool}_CHANNELS", "").split(",")}) or mirror
        alias = environ.get(f"{tool}_CHANNEL_ALIAS") or alias
    return mirror or (_under(alias) if alias else CHANNEL)


def _mirror_in(settings: dict[str, Any]) -> str | None:
    listed = [*(settings.get("channels") or ()), *(settings.get("default_channels") or ())]
    mirrors = [each for each in listed if each.rstrip("/").endswith(f"/{CHANNEL}")]
    mirrors += (settings.get("mirrored_channels") or {}).get(CHANNEL, [])
    if base := (settings.get("custom_channels") or {}).get(CHANNEL):
        mirrors.append(_under(base))
    return next(iter(mirrors), None)


def _under(base: object) -> str:
    return f"{str(base).rstrip('/')}/{CHANNEL}"


def _condarc_files(environ: Environ) -> list[Path]:
    """conda's search path, weakest first."""
    home = Path(environ.get("HOME") or Path.home())
    conda = environ.get("CONDA_EXE")
    folders = [
        "/etc/conda",
        "/var/lib/conda",
        conda and Path(conda).parent.parent,
        environ.get("MAMBA_ROOT_PREFIX"),
        Path(environ.get("XDG_CONFIG_HOME") or home / ".config", "conda"),
        home / ".conda",
        home,
        environ.get("CONDA_PREFIX"),
    ]
    names = (".condarc", "condarc", "condarc.d/*.y*ml", ".mambarc")
    files = [
        file for each in folders if each for name in names for file in matching(Path(each), name)
    ]
    return files + [Path(environ[name]) for name in ("CONDARC", "MAMBARC") if environ.get(name)]
