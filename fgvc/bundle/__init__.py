"""A bundle's folder, and the checked files in it."""

import os
from dataclasses import dataclass
from pathlib import Path

from fgvc._support.files import read_versioned, sha256
from fgvc._support.walking import printable
from fgvc.bundle.manifest import Graph, Manifest, Precision
from fgvc.errors import BundleError

MANIFEST_FILE = "manifest.json"


def require_utf8(folder: Path, remedy: str) -> None:
    """No engine opens any other path, and the folder's name stands in every answer."""
    for text in str(folder), _name_of(folder):
        if printable(text) != text:
            raise BundleError(f"The name {printable(text)} is not UTF-8. {remedy}")


def _name_of(folder: Path) -> str:
    # Not `resolve`: a link such as models/current keeps its name when its target changes.
    return Path(os.path.normpath(folder.absolute())).name


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "Bundle":
        folder = Path(folder)
        require_utf8(folder, "Move the bundle, or link to it from another name.")
        if not (folder / MANIFEST_FILE).is_file():
            cause = f"has no {MANIFEST_FILE}" if folder.exists() else "does not exist"
            raise BundleError(
                f"{folder} {cause}. Name a folder that fgvc-export wrote, such as models/dcl."
            )
        return cls(folder, read_versioned(folder / MANIFEST_FILE, Manifest, BundleError))

    @property
    def name(self) -> str:
        return _name_of(self.folder)

    def variants(self, graph: str, runtime: str) -> dict[Precision, str]:
        """Precision -> file name, for the variants of `graph` that `runtime` may be given."""
        variants = self.manifest.graphs[graph].variants
        return {v.name: v.file for v in variants if not v.runtimes or runtime in v.runtimes}

    def graph_file(self, graph: str, runtime: str, precision: Precision) -> "GraphFile":
        """The file that `runtime` should open, once its hash is confirmed."""
        name = self.variants(graph, runtime)[precision]
        return GraphFile(self, graph, precision, self.confirmed(name))

    def confirmed(self, name: str) -> Path:
        path = self.folder / name
        if not path.is_file():
            raise BundleError(f"{path} is missing. Copy the whole bundle, or export it again.")
        if sha256(path) != self.manifest.files.get(name):
            raise BundleError(
                f"{path} does not have the hash in {MANIFEST_FILE}: it was damaged or changed "
                "after export. Copy the bundle again, or export it again."
            )
        return path


@dataclass(frozen=True)
class GraphFile:
    """What a runtime is given to open."""

    bundle: Bundle
    graph_name: str
    precision: Precision
    path: Path

    @property
    def graph(self) -> Graph:
        return self.bundle.manifest.graphs[self.graph_name]

    @property
    def sha256(self) -> str:
        return self.bundle.manifest.files[self.path.name]

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.graph.size, self.graph.size, 3
