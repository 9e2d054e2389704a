"""Turns the command line's models, URLs and configurations into targets."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foredraft.bench.child_server import child_server
from foredraft.bench.client import Server
from foredraft.bench.targets import LEARNED, Target, key_for, labelled, parse_configs, parse_extras
from foredraft.contracts.errors import BenchError


@dataclass(frozen=True)
class _Entry:
    label: str
    # The label of its model or URL.
    source: str
    fields: Mapping[str, Any] = field(default_factory=dict)


class Lineup:
    """Checks every option at once, before any model is loaded.

    `models` maps a label to what `foredraft serve` is given. Configurations apply to the models,
    or to the URLs when there is no model. With `learned`, the last target runs a second time, with
    what the learned drafter knows.
    """

    def __init__(
        self,
        models: Mapping[str, str],
        urls: Sequence[str] = (),
        configs: Sequence[str] = (),
        extras: Sequence[str] = (),
        api_keys: Sequence[str] = (),
        *,
        learned: bool = False,
    ) -> None:
        self._models = models
        addresses = labelled(urls, "--url")
        self._remote = {
            label: Server.at(url, key_for(label, api_keys, addresses))
            for label, url in addresses.items()
        }
        variants = parse_configs(configs or (("none", "auto") if len(models) == 1 else ()))
        varied = list(models or addresses)
        self._entries = [_Entry(label, label) for label in addresses if models]
        for source in varied:
            self._entries += [
                _Entry(
                    name if len(varied) == 1 else f"{source}/{name}",
                    source,
                    {"speculative_config": config},
                )
                for name, config in variants.items()
            ] or [_Entry(source, source)]
        if learned:
            last = self._entries[-1]
            fields = {**last.fields, "use_history": "learned"}
            self._entries.append(_Entry(last.label + LEARNED, last.source, fields))
        self.labels = [entry.label for entry in self._entries]
        if len(set(self.labels)) < len(self.labels) or models.keys() & addresses.keys():
            raise BenchError(f"Two targets share a label: {', '.join(self.labels)}.")
        self._extras = parse_extras(extras, dict.fromkeys([*self.labels, *models, *addresses]))

    @contextmanager
    def running(
        self, recipe_folders: Sequence[Path] = (), flags: Sequence[str] = ()
    ) -> Iterator[list[Target]]:
        """Starts a server for each model, and stops them afterwards."""
        with ExitStack() as stack:
            servers = dict(self._remote)
            for label, model in self._models.items():
                servers[label] = stack.enter_context(child_server(model, recipe_folders, flags))
            yield [self._target(entry, servers[entry.source]) for entry in self._entries]

    def _target(self, entry: _Entry, server: Server) -> Target:
        fields = {**entry.fields, **self._extras[entry.source], **self._extras[entry.label]}
        if "model" not in fields:
            local = entry.source in self._models
            fields["model"] = "default" if local else _served_model(server)
        return Target(entry.label, server, fields)


def _served_model(server: Server) -> str:
    """Foredraft lists every recipe that it knows, but `default` is the one that it serves."""
    with suppress(BenchError, LookupError, TypeError):
        return str(server.get("/models/default")["id"])
    return server.first_model()
