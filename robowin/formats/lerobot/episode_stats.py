"""The statistics that a dataset stores for single episodes, and pooling those of episodes or of datasets."""

from collections.abc import Sequence
from typing import Any

from robowin.formats.lerobot.metadata import Metadata, StoredStats, as_arrays, pool_episodes
from robowin.formats.metadata_files import make_metadata_error, read_json_lines
from robowin.formats.parquet_columns import read_small
from robowin.io.files import SourceFile

COLUMN_PREFIX = "stats/"


def read_episode_stats(metadata: Metadata) -> dict[int, StoredStats]:
    """Return the statistics by episode id, then feature, then name. An episode that has none is left out."""
    if metadata.version == "v3.0":
        files = [file for file in metadata.episode_files if file.path.endswith(".parquet")]
    else:
        files = [file for file in metadata.stats_files if file.path.endswith(".jsonl")]
    found: dict[int, StoredStats] = {}
    for file in files:
        entries = read_json_lines(file) if file.path.endswith(".jsonl") else _read_columns(file)
        try:
            found |= {int(entry["episode_index"]): as_arrays(entry["stats"]) for entry in entries}
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise make_metadata_error(file.path, f"the statistics are malformed ({error!r})") from None
    return {episode: found[episode] for episode in metadata.episode_list.ids.tolist() if found.get(episode)}


def pool_stats(parts: Sequence[StoredStats], lengths: Sequence[int]) -> StoredStats:
    """Pool, by count, the features that all `parts` have. A part without counts is weighed by its length."""
    shared = [name for name in parts[0] if all(name in part for part in parts)]
    entries = [
        {"episode_index": number, "stats": {name: part[name] for name in shared}} for number, part in enumerate(parts)
    ]
    return pool_episodes(entries, dict(enumerate(lengths)))


def _read_columns(file: SourceFile) -> list[dict[str, Any]]:
    """Read the columns `stats/<feature>/<name>` of a list of episodes, as the entries of `episodes_stats.jsonl`."""
    entries = []
    for row in read_small(file).to_pylist():
        stats: dict[str, dict[str, Any]] = {}
        for column, value in row.items():
            if column.startswith(COLUMN_PREFIX) and value is not None:
                feature, _, name = column.removeprefix(COLUMN_PREFIX).rpartition("/")
                stats.setdefault(feature, {})[name] = value
        entries.append({"episode_index": row["episode_index"], "stats": stats})
    return entries
