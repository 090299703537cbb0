"""One commit of a dataset on the Hugging Face Hub, downloaded file by file as it is needed."""

import inspect
import json
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from robowin.errors import Message, Option, Remedy, abridge
from robowin.io.files import LocalFolder, SourceFile
from robowin.io.remote import retry

T = TypeVar("T")

# LeRobot tags the commit that holds each format.
FORMAT_TAGS = ("v3.0", "v2.1", "v2.0")
# Without a revision, the first of these that exists is read.
DEFAULT_REVISIONS = (*FORMAT_TAGS, "main")
DOWNLOADS_AT_ONCE = 8
MIN_BYTES_FOR_PROGRESS_BAR = 20_000_000
LISTING_VERSION = 1
COMMIT_HASH = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Repository:
    """A dataset on the Hub, and the `cache` that its files are downloaded into."""

    id: str
    token: str | bool | None = field(default=None, repr=False)
    cache: Path = field(default_factory=lambda: get_lerobot_home() / "hub")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the token, as workers read only what is already downloaded."""
        return Repository, (self.id, None, self.cache)

    @property
    def folder(self) -> Path:
        return self.cache / f"datasets--{self.id.replace('/', '--')}"

    def resolve_commit(self, revision: str | None) -> str:
        """Find the commit that `revision` means now or, if the Hub cannot be asked, meant when last downloaded."""
        if revision and COMMIT_HASH.fullmatch(revision):
            return revision
        revisions = [revision] if revision else DEFAULT_REVISIONS
        if not _is_offline():
            return self._retry(f"The Hub dataset {self.id}", partial(self._fetch_or_recall_commit, revisions))
        if commit := self._read_cached_commit(revisions):
            return commit
        wanted = f"{self.id} at {revision}" if revision else self.id
        raise FileNotFoundError(f"{wanted} is no local folder and is not in {self.cache}, and HF_HUB_OFFLINE is set.")

    def list_files(self, commit: str) -> dict[str, int]:
        """Fetch the size of every file in `commit`, by its path."""
        from huggingface_hub import list_repo_tree
        from huggingface_hub.hf_api import RepoFile

        def request() -> dict[str, int]:
            with self._translate_errors():
                entries = list_repo_tree(
                    self.id, repo_type="dataset", revision=commit, token=self.token, recursive=True
                )
                return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}

        return self._retry(f"The list of files of the Hub dataset {self.id}", request)

    def download(self, name: str, commit: str, root: Path | None, show_progress: bool) -> None:
        """Download the file `name` into `root`, or else into the cache."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import tqdm

        options: dict[str, Any] = {"revision": commit, "cache_dir": self.cache, "local_dir": root, "token": self.token}
        # Before version 1.1, the client draws a bar for every file.
        if not show_progress and "tqdm_class" in inspect.signature(hf_hub_download).parameters:
            options["tqdm_class"] = partial(tqdm, disable=True)

        def request() -> None:
            with self._translate_errors(f"file {name}"):
                hf_hub_download(self.id, name, repo_type="dataset", **options)

        self._retry(f"{name} of the Hub dataset {self.id}", request)

    def _retry(self, name: str, request: Callable[[], T]) -> T:
        return retry(name, request, {"token": self.token})

    @contextmanager
    def _translate_errors(self, wanted: str = "files") -> Iterator[None]:
        """Raise the errors of `huggingface_hub` as built-in ones."""
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            raise PermissionError("the dataset is gated: accept its terms on the Hub, and pass token") from None
        except errors.RepositoryNotFoundError:
            raise PermissionError("it does not exist, or is private and needs a token") from None
        except errors.LocalEntryNotFoundError as error:
            # It is a FileNotFoundError, but means that the Hub did not answer.
            raise OSError(str(error.__cause__ or error)) from None
        except errors.EntryNotFoundError:
            raise FileNotFoundError(f"The Hub dataset {self.id} has no {wanted}.") from None

    def _fetch_or_recall_commit(self, revisions: Sequence[str]) -> str:
        try:
            commit = self._fetch_commit(revisions)
        except PermissionError as error:
            raise FileNotFoundError(f"{self.id} is no local folder, and on the Hub {error}.") from None
        except Exception:
            if not (commit := self._read_cached_commit(revisions)):
                raise
        if commit is None:
            raise FileNotFoundError(f"The Hub dataset {self.id} has no revision {' or '.join(revisions)}.")
        return commit

    def _fetch_commit(self, revisions: Sequence[str]) -> str | None:
        """Ask the Hub for the commit of the first of `revisions` that exists, and note it in the cache."""
        from huggingface_hub import dataset_info, errors

        for revision in revisions:
            with suppress(errors.RevisionNotFoundError), self._translate_errors():
                commit = str(dataset_info(self.id, revision=revision, token=self.token, expand=["sha"]).sha)
                _save_atomically(self.folder / "refs" / revision, commit)
                return commit
        return None

    def _read_cached_commit(self, revisions: Sequence[str]) -> str | None:
        refs = (self.folder / "refs" / revision for revision in revisions)
        return next((ref.read_text().strip() for ref in refs if ref.is_file()), None)


@dataclass(frozen=True)
class HubFolder:
    """A `Folder` for the `subfolder` of a commit, in the cache that LeRobot uses or in a `root` of the user's."""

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
        return sorted({*listed, *filter(self._is_downloaded, LocalFolder(self.path).names(prefix))})

    def pin(self, names: Sequence[str]) -> list[SourceFile]:
        if missing := [name for name in names if not self._is_downloaded(name)]:
            self._download(missing)
        return LocalFolder(self.path).pin(names)

    def sync(self, force: bool) -> None:
        """Fetch the commit's list of files and its `meta/`, unless they are here. `force` replaces edited files."""
        if _is_offline():
            return
        try:
            if self._sizes is None:
                files = self.repository.list_files(self.commit)
                _save_atomically(self._listing_path, json.dumps({"version": LISTING_VERSION, "files": files}))
                vars(self)["_sizes"] = self._select_subfolder(files)
            listed = [name for name in self._sizes or () if name.startswith("meta/")]
            if wanted := [name for name in listed if force or not self._is_downloaded(name)]:
                self._download(wanted)
        except ConnectionError:
            if force or not self._is_downloaded("meta/info.json"):
                raise

    @property
    def _listing_path(self) -> Path:
        folder = self.root / ".cache/huggingface" if self.root else self.repository.folder
        return folder / "robowin" / f"{self.commit}.json"

    @cached_property
    def _sizes(self) -> dict[str, int] | None:
        """The sizes of the commit's files by name. None if another program downloaded them, and made no list."""
        with suppress(OSError, ValueError):
            listing = json.loads(self._listing_path.read_bytes())
            if listing["version"] == LISTING_VERSION:
                return self._select_subfolder(listing["files"])
        return None

    def _select_subfolder(self, sizes: dict[str, int]) -> dict[str, int]:
        prefix = posixpath.join(self.subfolder, "")
        return {path.removeprefix(prefix): size for path, size in sizes.items() if path.startswith(prefix)}

    def _is_downloaded(self, name: str) -> bool:
        """Whether the file is here, and is of this commit or else edited by the user."""
        if self.root and read_downloaded_commit(self.root, posixpath.join(self.subfolder, name)) not in (
            self.commit,
            None,
        ):
            return False
        return os.path.isfile(f"{self.path}/{name}")

    def _download(self, names: list[str]) -> None:
        from huggingface_hub.utils import tqdm

        if self._sizes is not None and (absent := [name for name in names if name not in self._sizes]):
            raise FileNotFoundError(f"The Hub dataset {self.repository.id} has no file {absent[0]}.")
        if _is_offline():
            cause = f"HF_HUB_OFFLINE is set, and these files of {self.repository.id} are not downloaded"
            choose = Message("choose ", Option("episodes"), " and ", Option("columns"), " that are")
            raise ConnectionError(Message(f"{cause}: {abridge(names, 3)}. ", Remedy("go online", choose)))
        with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
            downloads = pool.map(self._download_one, names)
            list(tqdm(downloads, desc=self.repository.id, total=len(names), unit="file"))

    def _download_one(self, name: str) -> None:
        is_large = (self._sizes or {}).get(name, MIN_BYTES_FOR_PROGRESS_BAR) >= MIN_BYTES_FOR_PROGRESS_BAR
        self.repository.download(posixpath.join(self.subfolder, name), self.commit, self.root, show_progress=is_large)
        # When the Hub does not answer, the client settles for a file of another commit.
        if not self._is_downloaded(name):
            raise ConnectionError(f"{self.path}/{name} is of another commit, and the Hub did not answer. Try again.")


def get_lerobot_home() -> Path:
    """Return the folder in which LeRobot keeps its datasets."""
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    hub_home = os.environ.get("HF_HOME", f"{cache}/huggingface")
    return Path(os.environ.get("HF_LEROBOT_HOME", f"{hub_home}/lerobot")).expanduser().absolute()


def read_downloaded_commit(root: Path, name: str) -> str | None:
    """Read the commit from which `huggingface_hub` put the file `name` into `root`. None if it was edited since."""
    with suppress(OSError, ValueError):
        commit, _, written_s = (root / f".cache/huggingface/download/{name}.metadata").read_text().split()
        return commit if (root / name).stat().st_mtime <= float(written_s) + 1 else None
    return None


def _is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def _save_atomically(path: Path, text: str) -> None:
    """Replace a small file in one step, as other ranks may be reading it. A read-only cache goes without."""
    with suppress(OSError):
        if path.is_file() and path.read_text() == text:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        draft.write_text(text)
        draft.replace(path)
