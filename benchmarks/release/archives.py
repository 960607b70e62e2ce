"""What the wheel and the source archive must hold, and what no file may name."""

import re
import tarfile
import tomllib
import zipfile
from collections.abc import Mapping, Set
from email import message_from_bytes
from hashlib import sha256
from pathlib import Path

from benchmarks.release.expecting import expect, output_of

_PACKAGE = "airflow_flowopt/"
_APACHE_2_SHA256 = "cfc7749b96f63bd31c3c42b5c471bf756814053e847c10f3eb003417bc523d30"
_REGISTRY = rb"index[-_]url|find[-_]links|https?://\S+/simple\b|\bpypi\.\w|pythonhosted\.\w"


def check_archives(checkout: Path, wheel: Path, sdist: Path) -> None:
    listing = output_of("git", "ls-files", "-z", folder=checkout).stdout
    tracked = set(listing.split("\0")[:-1])
    in_wheel, in_sdist = _files_of_wheel(wheel), _files_of_sdist(sdist)

    _expect_same(sdist.name, in_sdist.keys() - {"PKG-INFO"}, tracked)
    code = {name for name in in_wheel if ".dist-info/" not in name}
    _expect_same(wheel.name, code, {name for name in tracked if name.startswith(_PACKAGE)})
    about = {name.partition("/")[2]: in_wheel[name] for name in in_wheel.keys() - code}
    _check_metadata(about, in_sdist)

    places = (re.escape(f"{place}/".encode()) for place in (checkout, Path.home()))
    private = re.compile(b"|".join([_REGISTRY, *places]))
    for name, content in (in_sdist | in_wheel).items():
        for found in private.findall(content):
            expect(False, f"{name} names a registry or a path of this machine: {found.decode()}")


def _check_metadata(about: Mapping[str, bytes], source: Mapping[str, bytes]) -> None:
    metadata = message_from_bytes(about["METADATA"])
    project = tomllib.loads(source["pyproject.toml"].decode())["project"]
    expect(metadata["Name"] == "airflow-flowopt", f"The wheel is named {metadata['Name']}.")
    expect(metadata["License-Expression"] == "Apache-2.0", "The wheel states another licence.")
    licence = sha256(about.get("licenses/LICENSE", b"")).hexdigest()
    expect(licence == _APACHE_2_SHA256, "The wheel lacks the text of the Apache License 2.0.")
    expect(b"Tag: py3-none-any" in about["WHEEL"], "The wheel is tied to a platform.")
    extras = set(metadata.get_all("Provides-Extra", ()))
    _expect_same("The list of extras", extras, project["optional-dependencies"].keys())
    for requirement in metadata.get_all("Requires-Dist", ()):
        expect(not re.search("==|@", requirement.partition(";")[0]), f"{requirement} is pinned.")
    newest = re.search(r"^## (\S+)", source["CHANGELOG.md"].decode(), re.MULTILINE)
    version = metadata["Version"]
    expect(newest and newest[1] == version, f"The changelog does not begin with {version}.")


def _expect_same(what: str, found: Set[str], wanted: Set[str]) -> None:
    expect(not wanted - found, f"{what} lacks {sorted(wanted - found)}.")
    expect(not found - wanted, f"{what} should not have {sorted(found - wanted)}.")


def _files_of_wheel(wheel: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _files_of_sdist(sdist: Path) -> dict[str, bytes]:
    with tarfile.open(sdist) as archive:
        opened = ((member.name, archive.extractfile(member)) for member in archive)
        return {name.partition("/")[2]: file.read() for name, file in opened if file}
