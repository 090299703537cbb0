"""One commit of a dataset on the Hugging Face Hub, downloaded file by file as it is needed."""

import os
import posixpath
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from robowin.errors import abridged
from robowin.storage.files import LocalFolder, SourceFile
from robowin.storage.remote.network import retried

T = TypeVar("T")

# LeRobot tags the commit that holds each format. Without a revision, the first of these that exists is read.
DEFAULT_REVISIONS = ("v3.0", "v2.1", "v2.0", "main")
DOWNLOADS_AT_ONCE = 8
OWN_BAR_BYTES = 20_000_000


def lerobot_home() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    hub_home = os.environ.get("HF_HOME", f"{cache}/huggingface")
    return Path(os.environ.get("HF_LEROBOT_HOME", f"{hub_home}/lerobot")).expanduser().absolute()


def downloaded_commit(root: Path, name: str) -> str | None:
    """The commit that `huggingface_hub` put the file `name` into `root` from, unless it was edited since."""
    with suppress(OSError, ValueError):
        commit, _, written_s = (root / f".cache/huggingface/download/{name}.metadata").read_text().split()
        return commit if (root / name).stat().st_mtime <= float(written_s) + 1 else None
    return None


@dataclass(frozen=True)
class Repository:
    id: str
    token: str | bool | None = field(default=None, repr=False)
    cache: Path = field(default_factory=lambda: lerobot_home() / "hub")

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers read what is already downloaded, so no pickle needs the token."""
        return Repository, (self.id, None, self.cache)

    @property
    def folder(self) -> Path:
        return self.cache / f"datasets--{self.id.replace('/', '--')}"

    def commit(self, revision: str | None) -> str:
        """What `revision` means now or, if the Hub cannot be asked, what it meant when last downloaded."""
        import huggingface_hub as hub

        revisions = [revision] if revision else DEFAULT_REVISIONS
        if not hub.is_offline_mode():
            return self.ask(f"The Hub dataset {self.id}", partial(self._current_commit, revisions))
        if commit := self._resolved(revisions, local_files_only=True):
            return commit
        wanted = f"{self.id} at {revision}" if revision else self.id
        raise FileNotFoundError(f"{wanted} is no local folder and is not in {self.cache}, and HF_HUB_OFFLINE is set.")

    def call(self, function: Callable[..., T], **arguments: Any) -> T:
        """Call a function of `huggingface_hub` on this repository."""
        from huggingface_hub import errors

        try:
            return function(self.id, repo_type="dataset", cache_dir=self.cache, token=self.token, **arguments)
        except errors.GatedRepoError:
            raise PermissionError("the dataset is gated: accept its terms on the Hub, and pass token") from None
        except errors.RepositoryNotFoundError:
            raise PermissionError("it does not exist, or is private and needs a token") from None
        except errors.RemoteEntryNotFoundError:
            raise FileNotFoundError(f"The Hub dataset {self.id} has no file {arguments.get('filename')}.") from None
        except errors.LocalEntryNotFoundError as error:
            # It is a FileNotFoundError, but means that the Hub did not answer.
            raise OSError(str(error.__cause__ or error)) from None

    def ask(self, name: str, request: Callable[[], T]) -> T:
        return retried(name, request, {"token": self.token})

    def _current_commit(self, revisions: Sequence[str]) -> str:
        try:
            commit = self._resolved(revisions, local_files_only=False)
        except PermissionError as error:
            raise FileNotFoundError(f"{self.id} is no local folder, and on the Hub {error}.") from None
        except Exception:
            if not (commit := self._resolved(revisions, local_files_only=True)):
                raise
        if commit is None:
            raise FileNotFoundError(f"The Hub dataset {self.id} has no revision {' or '.join(revisions)}.")
        return commit

    def _resolved(self, revisions: Sequence[str], local_files_only: bool) -> str | None:
        from huggingface_hub import errors, resolve_revision

        for revision in revisions:
            with suppress(errors.RevisionResolutionError if local_files_only else errors.RevisionNotFoundError):
                return self.call(resolve_revision, revision=revision, local_files_only=local_files_only).resolved
        return None


@dataclass(frozen=True)
class HubFolder:
    """The `subfolder` of a commit, in the cache that LeRobot uses or in a `root` of the user's."""

    repository: Repository
    commit: str
    root: Path | None = None
    subfolder: str = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return HubFolder, (self.repository, self.commit, self.root, self.subfolder)

    @property
    def path(self) -> str:
        return str((self.root or self.repository.folder / "snapshots" / self.commit) / self.subfolder)

    def names(self, prefix: str) -> list[str]:
        listed = (name for name in self._sizes or () if name.startswith(posixpath.join(prefix, "")))
        return sorted({*listed, *filter(self._holds, LocalFolder(self.path).names(prefix))})

    def pin(self, names: Sequence[str]) -> list[SourceFile]:
        if missing := [name for name in names if not self._holds(name)]:
            self._download(missing)
        return LocalFolder(self.path).pin(names)

    def synced(self, force: bool) -> "HubFolder":
        """This folder, once the commit's list of files and its `meta/` are here. `force` replaces edited ones."""
        from huggingface_hub import is_offline_mode, snapshot_download

        if is_offline_mode() or (self._sizes is not None and not force):
            return self
        wanted = [f"{posixpath.join(self.subfolder, 'meta')}/*"]
        try:
            self._fetch("meta/", snapshot_download, allow_patterns=wanted)
        except ConnectionError:
            if force or not self._holds("meta/info.json"):
                raise
        return replace(self)

    @cached_property
    def _sizes(self) -> dict[str, int] | None:
        """Of all files in the commit. None for a copy from before `huggingface_hub` kept that list."""
        from huggingface_hub import errors, get_cached_repo_tree

        repository, inside = self.repository, posixpath.join(self.subfolder, "")
        try:
            files = get_cached_repo_tree(
                repository.id,
                repo_type="dataset",
                revision=self.commit,
                cache_dir=repository.cache,
                local_dir=self.root,
            )
        except errors.CachedRepoTreeNotFoundError:
            return None
        return {file.path.removeprefix(inside): file.size for file in files if file.path.startswith(inside)}

    def _holds(self, name: str) -> bool:
        if self.root and downloaded_commit(self.root, posixpath.join(self.subfolder, name)) not in (self.commit, None):
            return False
        return os.path.isfile(f"{self.path}/{name}")

    def _download(self, names: list[str]) -> None:
        from huggingface_hub import is_offline_mode
        from huggingface_hub.utils import tqdm

        if self._sizes is not None and (absent := [name for name in names if name not in self._sizes]):
            raise FileNotFoundError(f"The Hub dataset {self.repository.id} has no file {absent[0]}.")
        if is_offline_mode():
            raise ConnectionError(
                f"HF_HUB_OFFLINE is set, and these files of {self.repository.id} are not downloaded: "
                f"{abridged(names, 3)}. Go online, or choose `episodes` and `columns` that are."
            )
        with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
            list(tqdm(pool.map(self._download_one, names), self.repository.id, len(names), unit="file"))

    def _download_one(self, name: str) -> None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import tqdm

        is_large = (self._sizes or {}).get(name, OWN_BAR_BYTES) >= OWN_BAR_BYTES
        progress = None if is_large else partial(tqdm, disable=True)
        self._fetch(name, hf_hub_download, filename=posixpath.join(self.subfolder, name), tqdm_class=progress)
        # When the Hub does not answer, the client settles for a file of another commit.
        if not self._holds(name):
            raise ConnectionError(f"{self.path}/{name} is of another commit, and the Hub did not answer. Try again.")

    def _fetch(self, name: str, download: Callable[..., Any], **arguments: Any) -> None:
        request = partial(self.repository.call, download, revision=self.commit, local_dir=self.root, **arguments)
        self.repository.ask(f"{name} of the Hub dataset {self.repository.id}", request)
