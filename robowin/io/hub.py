"""One commit of a dataset on the Hugging Face Hub, downloaded file by file as it is needed."""

import inspect
import json
import logging
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from robowin.errors import Message, Option, Remedy, abridge
from robowin.io.files import LocalFolder, SourceFile
from robowin.io.ranks import agree_among_ranks
from robowin.io.remote import SILENCE_TIMEOUT_S, RefusedError, Retrier, UnreachableError, get_request_pool

T = TypeVar("T")

# LeRobot tags the commit that holds each format.
FORMAT_TAGS = ("v3.0", "v2.1", "v2.0")
# Without a revision, the first of these that exists is read.
DEFAULT_REVISIONS = (*FORMAT_TAGS, "main")
DOWNLOADS_AT_ONCE = 8
MIN_BYTES_FOR_PROGRESS_BAR = 20_000_000
LISTING_VERSION = 1
COMMIT_HASH = re.compile(r"[0-9a-f]{40}")

_logger = logging.getLogger("robowin")


@dataclass(frozen=True)
class Repository:
    """A dataset on the Hub, and the `cache` that its files are downloaded into."""

    id: str
    token: str | bool | None = field(default=None, repr=False)
    cache: Path = field(default_factory=lambda: get_lerobot_home() / "hub")
    endpoint: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the token, as workers read only what is already downloaded."""
        return Repository, (self.id, None, self.cache, self.endpoint)

    @property
    def folder(self) -> Path:
        return self.cache / f"datasets--{self.id.replace('/', '--')}"

    @cached_property
    def retrier(self) -> Retrier:
        return Retrier({"token": self.token})

    def resolve_commit(self, revision: str | None, may_fall_back: bool) -> str:
        """Find the commit that `revision` means for all ranks of this job.

        Offline, or with `may_fall_back` when the Hub cannot be reached, that is what it meant when last downloaded.
        """
        if revision and COMMIT_HASH.fullmatch(revision):
            return revision
        return self.agree(f"@{revision or ''}", partial(self._fetch_or_recall_commit, revision, may_fall_back))

    def resolve_uncached(self, revision: str) -> str:
        """The same for reading in place, which has nothing to fall back on."""
        if COMMIT_HASH.fullmatch(revision):
            return revision
        return self.agree(f"@{revision}", lambda: self._fetch_commit([revision])[1])

    def agree(self, subject: str, find_commit: Callable[[], str]) -> str:
        """Return the commit that the first rank of this job found for `subject`."""
        return agree_among_ranks(f"{self._url}/{self.id}{subject}", find_commit, self.cache / ".robowin-jobs")

    def list_files(self, commit: str, folder: str = "") -> dict[str, dict[str, Any]]:
        """Fetch the entry, with `size` and `oid`, of every file below `folder` in `commit`, by its path."""
        files: dict[str, dict[str, Any]] = {}
        url = f"{self._url}/api/datasets/{self.id}/tree/{commit}/{quote(folder, safe='')}".rstrip("/")
        url += "?recursive=true"
        while url:
            try:
                page = self._call(f"The list of files of the Hub dataset {self.id}", partial(self.get, url))
            except FileNotFoundError:
                if files or not folder:
                    raise
                break
            files |= {entry["path"]: entry for entry in page.json() if entry["type"] == "file"}
            url = page.links.get("next", {}).get("url", "")
        return files

    def format_file_url(self, name: str, commit: str) -> str:
        return f"{self._url}/datasets/{self.id}/resolve/{commit}/{quote(name)}"

    def get(self, url: str, headers: dict[str, str] | None = None) -> Any:
        """Make one request, with a timeout, which the client's own calls lack. Only the Hub itself gets the token."""
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        own = build_hf_headers(token=self.token if url.startswith(f"{self._url}/") else False)
        response = get_session().get(url, headers=own | (headers or {}), timeout=SILENCE_TIMEOUT_S)
        hf_raise_for_status(response)
        return response

    def download(self, name: str, commit: str, root: Path | None, show_progress: bool) -> None:
        """Download the file `name` into `root`, or else into the cache."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import tqdm

        options: dict[str, Any] = {"revision": commit, "cache_dir": self.cache, "local_dir": root, "token": self.token}
        # Before version 1.1, the client draws a bar for every file.
        if not show_progress and "tqdm_class" in inspect.signature(hf_hub_download).parameters:
            options["tqdm_class"] = partial(tqdm, disable=True)

        request = partial(hf_hub_download, self.id, name, repo_type="dataset", **options)
        self._call(f"{name} of the Hub dataset {self.id}", request, f"file {name}")

    @property
    def _url(self) -> str:
        from huggingface_hub import constants

        return (self.endpoint or constants.ENDPOINT).rstrip("/")

    def _call(self, name: str, request: Callable[[], T], wanted: str = "files") -> T:
        def attempt() -> T:
            with self._translate_errors(wanted):
                return request()

        return self.retrier.call(name, attempt)

    @contextmanager
    def _translate_errors(self, wanted: str) -> Iterator[None]:
        """Raise the errors of `huggingface_hub` as built-in ones."""
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            raise PermissionError("the dataset is gated: accept its terms on the Hub, and pass token") from None
        except errors.RevisionNotFoundError:
            raise FileNotFoundError(f"The Hub dataset {self.id} has no such revision.") from None
        except errors.RepositoryNotFoundError:
            raise PermissionError("it does not exist, or is private and needs a token") from None
        except errors.LocalEntryNotFoundError as error:
            # It is a FileNotFoundError, but means that the Hub did not answer.
            raise OSError(str(error.__cause__ or error)) from error
        except errors.EntryNotFoundError:
            raise FileNotFoundError(f"The Hub dataset {self.id} has no {wanted}.") from None

    def _fetch_or_recall_commit(self, revision: str | None, may_fall_back: bool) -> str:
        wanted = f"{self.id} at {revision}" if revision else self.id
        if is_offline():
            if commit := self.recall_commit(revision):
                return commit
            raise FileNotFoundError(
                f"{wanted} is no local folder and is not in {self.cache}, and HF_HUB_OFFLINE is set."
            )
        try:
            found, commit = self._fetch_commit([revision] if revision else DEFAULT_REVISIONS)
        except UnreachableError:
            if not (may_fall_back and (commit := self.recall_commit(revision))):
                raise
            _logger.warning(
                "The Hub cannot be reached, so %s is read as last downloaded, at commit %s.", wanted, commit
            )
            return commit
        _save_atomically(self.folder / "refs" / found, commit)
        if not revision:
            _save_atomically(self._default_revision_path, found)
        return commit

    def _fetch_commit(self, revisions: Sequence[str]) -> tuple[str, str]:
        """Ask the Hub for the first of `revisions` that exists, and return it with its commit."""
        for revision in revisions:
            url = f"{self._url}/api/datasets/{self.id}/revision/{quote(revision, safe='')}?expand=sha"
            try:
                return revision, self._call(f"The Hub dataset {self.id}", partial(self._fetch_sha, url))
            except RefusedError as error:
                raise FileNotFoundError(f"{self.id} is no local folder. {error}") from None
            except FileNotFoundError:
                continue
        raise FileNotFoundError(f"The Hub dataset {self.id} has no revision {' or '.join(revisions)}.")

    def _fetch_sha(self, url: str) -> str:
        return str(self.get(url).json()["sha"])

    def recall_commit(self, revision: str | None) -> str | None:
        """Read from the cache the commit that `revision` last meant."""
        if revision:
            revisions: Sequence[str] = [revision]
        elif self._default_revision_path.is_file():
            revisions = [self._default_revision_path.read_text()]
        else:
            # Another program filled the cache. A later revision is the default only if the Hub lacks the earlier ones.
            revisions = DEFAULT_REVISIONS if is_offline() else DEFAULT_REVISIONS[:1]
        for name in revisions:
            if (ref := self.folder / "refs" / name).is_file():
                if name != revisions[0]:
                    _logger.warning("HF_HUB_OFFLINE is set, so %s is read at %s, which is in the cache.", self.id, name)
                return ref.read_text().strip()
        return None

    @property
    def _default_revision_path(self) -> Path:
        return self.folder / "robowin" / "default-revision"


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
        with lock_root(self.root):
            if missing := [name for name in names if not self._is_downloaded(name)]:
                self._download(missing)
        return LocalFolder(self.path).pin(names)

    def sync(self, force: bool) -> None:
        """Fetch the commit's list of files and its `meta/`, unless they are here. `force` replaces edited files."""
        if is_offline():
            return
        try:
            if self._sizes is None:
                files = {path: entry["size"] for path, entry in self.repository.list_files(self.commit).items()}
                _save_atomically(self._listing_path, json.dumps({"version": LISTING_VERSION, "files": files}))
                vars(self)["_sizes"] = self._select_subfolder(files)
            listed = [name for name in self._sizes or () if name.startswith("meta/")]
            with lock_root(self.root):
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
        if is_offline():
            cause = f"HF_HUB_OFFLINE is set, and these files of {self.repository.id} are not downloaded"
            choose = Message("choose ", Option("episodes"), " and ", Option("columns"), " that are")
            raise ConnectionError(Message(f"{cause}: {abridge(names, 3)}. ", Remedy("go online", choose)))
        downloads = [get_request_pool(DOWNLOADS_AT_ONCE).submit(self._download_one, name) for name in names]
        try:
            for download in tqdm(downloads, desc=self.repository.id, unit="file"):
                download.result()
        except BaseException as error:
            running = [download for download in downloads if not download.cancel()]
            if not isinstance(error, KeyboardInterrupt):
                wait(running)
            raise

    def _download_one(self, name: str) -> None:
        is_large = (self._sizes or {}).get(name, MIN_BYTES_FOR_PROGRESS_BAR) >= MIN_BYTES_FOR_PROGRESS_BAR
        self.repository.download(posixpath.join(self.subfolder, name), self.commit, self.root, show_progress=is_large)
        # When the Hub does not answer, the client settles for a file of another commit.
        if not self._is_downloaded(name):
            raise ConnectionError(f"{self.path}/{name} is of another commit, and the Hub did not answer. Try again.")


@contextmanager
def lock_root(root: Path | None) -> Iterator[None]:
    """Keep other processes from downloading into `root`, where the client removes a file before it writes it."""
    with ExitStack() as stack:
        if root:
            from huggingface_hub.utils import WeakFileLock

            with suppress(OSError):  # Nobody downloads into a folder that is read-only.
                (root / ".cache/huggingface").mkdir(parents=True, exist_ok=True)
                stack.enter_context(WeakFileLock(root / ".cache/huggingface/robowin.lock"))
        yield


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


def is_offline() -> bool:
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
