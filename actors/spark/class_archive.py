"""Keeps an archive for class-data sharing, from which Spark's JVMs map their classes instead of loading them.

The first Spark lists the classes that it loads, and the archive is made from that list in the background. A JVM
ignores an archive that is missing, or that was made for other jars or another Java.

The archive saves about a quarter of Spark's start. Making it takes about half a minute of one core, and a run that ends
sooner leaves that to a later one.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import shutil
import stat
import subprocess
import threading
import time
from pathlib import Path
from typing import IO

from wakeline.connectors.core.installation import cache_home

FOLDER_VARIABLE = "WAKELINE_CLASS_ARCHIVES"  # a private Ray sets it, since its processes have another HOME

_FIRST_JAVA = 17  # that can write a list for each process
_MOST_ARCHIVES = 3  # of 150 MB each, for as many installations
_AFTER_FIRST_TASK = "org/apache/spark/scheduler/DirectTaskResult"
_POLL_SECONDS = 2
# Runs a command at the lowest priority, and kills it once our end of its input closes.
_TIED_TO_INPUT = 'exec 3<&0; (read _ <&3; kill -9 0) & exec nice -n 19 "$@"'
_log = logging.getLogger(__name__)


def archive_folder() -> str:
    """Returns where this user's archives are kept, which is empty if they are turned off."""
    return os.environ.get(FOLDER_VARIABLE, str(cache_home() / "wakeline" / "class-archives"))


def java_options(folder: Path, class_path: str, can_make: bool) -> list[str]:
    """Returns the options with which a JVM uses the archive, or else helps to make it. Trouble only costs time."""
    try:
        java = Path(shutil.which("java") or "java").resolve(strict=True)
        if _java_version(java) < _FIRST_JAVA or not _is_usable(folder):
            return []
        archive = folder / f"{_fingerprint(java, class_path)}.jsa"
        if archive.exists():
            archive.touch()  # the least recently used ones are removed
            return [f"-XX:SharedArchiveFile={archive}"] if archive.stat().st_size else []
        return _begin(java, class_path, archive) if can_make else []
    except OSError as error:
        _log.info("Spark starts without a class archive: %s", error)
        return []


def _java_version(java: Path) -> int:
    found = re.search(r'^JAVA_VERSION="(\d+)', (java.parents[1] / "release").read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def _is_usable(folder: Path) -> bool:
    """Makes the folder. An archive is code, so no other user may be able to replace it."""
    if not folder.is_absolute() or not re.fullmatch(r"[\w./@+-]+", str(folder)):  # Spark splits and expands options
        return False
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    real = folder.resolve()
    above = (parent.stat() for parent in {*folder.parents, *real.parents})
    return not real.stat().st_mode & 0o022 and all(
        each.st_uid in (0, os.getuid()) and (not each.st_mode & 0o022 or each.st_mode & stat.S_ISVTX)
        for each in (real.stat(), *above)
    )


def _fingerprint(java: Path, class_path: str) -> str:
    files = [java, java.parents[1] / "lib" / "modules"]
    for entry in map(Path, class_path.split(os.pathsep)):
        files += entry.parent.glob("*.jar") if entry.name == "*" else [entry]
    facts = [(str(file), file.stat().st_size, file.stat().st_mtime) for file in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _begin(java: Path, class_path: str, archive: Path) -> list[str]:
    """Raises if another process is making an archive."""
    work = archive.with_name("work")
    with contextlib.ExitStack() as cleanup:
        lock = cleanup.enter_context(open(archive.with_name("lock"), "w"))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        cleanup.pop_all()
    threading.Thread(target=_make, args=(java, class_path, archive, work, lock), daemon=True).start()
    return [f"-XX:DumpLoadedClassList={work}/%p.classes"]


def _make(java: Path, class_path: str, archive: Path, work: Path, lock: IO[str]) -> None:
    with lock, contextlib.suppress(OSError):
        while _AFTER_FIRST_TASK not in (classes := _loaded_classes(work)):
            time.sleep(_POLL_SECONDS)
        (listed := work / "list").write_text("".join(f"{line}\n" for line in classes))
        made = work / archive.name
        options = "-Xshare:dump", "-XX:+UseSerialGC", f"-XX:SharedClassListFile={listed}"
        status = _run([str(java), *options, f"-XX:SharedArchiveFile={made}", "-cp", class_path], work)
        if status == 0 and made.exists():
            with made.open("rb") as file:
                os.fsync(file.fileno())
            made.replace(archive)
        elif status in (0, 1):  # this Java cannot, and was not just killed
            archive.touch()  # an empty file keeps later runs from trying
        for left in work.iterdir():  # the folder stays, since a new executor writes its list there
            left.unlink()
        by_use = sorted(archive.parent.glob("*.jsa"), key=lambda each: each.stat().st_mtime)
        for old in by_use[:-_MOST_ARCHIVES]:
            old.unlink()


def _loaded_classes(work: Path) -> dict[str, None]:
    """Merges the JVMs' lists, without lines that are half written or that hold for one process only."""
    lines = (line for file in work.glob("*.classes") for line in file.read_text(errors="replace").split("\n")[:-1])
    return dict.fromkeys(line.partition(" id: ")[0] for line in lines if " source: " not in line)


def _run(command: list[str], folder: Path) -> int:
    words, nowhere = ["/bin/sh", "-c", _TIED_TO_INPUT, "sh", *command], subprocess.DEVNULL
    with subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, cwd=folder, process_group=0
    ) as process:
        return process.wait()
