"""Keeps the secrets among `--dataset.storage_options` out of LeRobot's config, which it logs, saves and uploads."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from robowin.io.remote import redact

FLAG = "--dataset.storage_options"
# Any other option may be a secret, whatever it is called.
PUBLIC_OPTIONS = frozenset(
    {"account_name", "anon", "endpoint", "endpoint_url", "profile", "project", "region_name", "requester_pays"}
)


class StorageOptions:
    """Holds a run's storage options, of which LeRobot sees only the public ones."""

    def __init__(self) -> None:
        self._given: dict[str, Any] = {}
        self._configured: dict[str, Any] = {}

    @property
    def values(self) -> dict[str, Any] | None:
        return (self._configured | self._given) or None

    def take_from_flags(self, flags: Sequence[str]) -> list[str]:
        """Return LeRobot's `flags` without the secrets. Experiment trackers record the command line too."""
        kept = []
        remaining = iter(flags)
        for flag in remaining:
            name, is_joined, value = flag.partition("=")
            if name == FLAG:
                flag = f"{FLAG}={self._take_from_text(value if is_joined else next(remaining, ''))}"
            kept.append(flag)
        return kept

    def _take_from_text(self, text: str) -> str:
        if text.startswith("include "):  # LeRobot's parser reads that file into the config.
            return text
        self._given = _parse_options(text)
        return json.dumps(_keep_public(self._given))

    def wrap_post_init(self, post_init: Callable[[Any], None]) -> Callable[[Any], None]:
        """Wrap `DatasetConfig.__post_init__`, to take the options that a config file holds."""

        def take_options(config: Any) -> None:
            check_location("--dataset.repo_id", config.repo_id)
            check_location("--dataset.root", config.root)
            if config.storage_options:
                self._configured |= config.storage_options
                config.storage_options = _keep_public(config.storage_options)
            post_init(config)

        return take_options

    def log_unsaved(self) -> None:
        options = self.values or {}
        if unsaved := sorted(options.keys() - _keep_public(options).keys()):
            logging.info("Checkpoints leave out %s of %s. Give the flag again to resume.", unsaved, FLAG)


def _parse_options(text: str) -> dict[str, Any]:
    """Read the flag's value as LeRobot would. An error does not quote it."""
    import yaml

    try:
        options = yaml.safe_load(text)
    except yaml.YAMLError:
        options = text
    if options is not None and not isinstance(options, dict):
        raise ValueError(f"""{FLAG} takes a mapping, as in '{{"endpoint_url": "http://localhost:9000"}}'.""")
    return options or {}


def _keep_public(options: Mapping[str, Any]) -> dict[str, str]:
    """LeRobot keeps every value as text, which would make a false one true."""
    return {
        name: str(value)
        for name, value in options.items()
        if name in PUBLIC_OPTIONS and value and isinstance(value, str | bool) and redact(str(value)) == str(value)
    }


def check_location(flag: str, location: Any) -> None:
    if redact(str(location)) != str(location):
        raise ValueError(
            f"{flag} holds a password or signature, which LeRobot would log and save in every checkpoint. "
            f"Give {redact(str(location))}, and the credentials in {FLAG} or in the environment."
        )
