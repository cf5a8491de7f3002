"""OpenTelemetry metrics. They are read from the ledger, so they cover the forgets of every client of a home."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from unghost import AsyncMemory, Guard, Memory, extras
from unghost.errors import Error, InvalidInput
from unghost.extension import Extension, GuardExtension
from unghost.store.tally import Erasures, OpenCases, home_id, is_closed, open_cases

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

__all__ = ["observe"]

_PATIENCE = 2.0  # The SDK runs callbacks in turn, so waiting out an outage would hold up the program's other metrics.
_DAY = 86400
_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 10, 60, 600, 3600, *(days * _DAY for days in (1, 3, 7, 8, 14, 30, 90)))


def observe(memory: Memory | AsyncMemory | Guard, meter_provider: "MeterProvider | None" = None) -> None:
    """Report open cases, the age of the oldest, and the time to erasure, until the memory is closed.

    The provider is by default OpenTelemetry's global one. Nothing is exported unless it has an exporter.
    """
    api = extras.require("opentelemetry.metrics", "otel")
    if not isinstance(memory, Memory | AsyncMemory | Guard):
        raise InvalidInput("observe takes an open memory or a guard.")
    blocking = (GuardExtension(memory).home if isinstance(memory, Guard) else Extension(memory)).memory
    provider = meter_provider or api.get_meter_provider()
    with _registering:
        # The SDK ignores the callbacks of a second instrument with the same name.
        if provider not in _instruments:
            _instruments[provider] = _Instruments(api, provider.get_meter("unghost"))
        instruments = _instruments[provider]
    instruments.add(blocking)


class _Watch:
    """One home, however many memories have it open. One reading serves both gauges."""

    def __init__(self, memory: Memory, identity: str, histogram: Any) -> None:
        self.memories, self.attributes = [memory], {"unghost.home": identity}
        self._histogram, self._erasures = histogram, Erasures(memory)
        self._thread: threading.Thread | None = None
        self._found: OpenCases | None = None
        self._served: set[str] = set()

    def cases(self, gauge: str) -> OpenCases | None:
        """None if the home does not answer in time. A reading that ends late serves the next collection."""
        if gauge in self._served:
            self._served.clear()
        if not self._served:
            self._refresh()
        self._served.add(gauge)
        return None if self._thread else self._found

    def _refresh(self) -> None:
        if self._thread is None:
            self._found = None
            self._thread = threading.Thread(target=self._read, name="unghost-metrics", daemon=True)
            self._thread.start()
        self._thread.join(_PATIENCE)
        if not self._thread.is_alive():
            self._thread = None

    def _read(self) -> None:
        for memory in self.memories:
            if is_closed(memory):
                self.memories = [other for other in self.memories if other is not memory]
                continue
            with suppress(Error):
                for seconds in self._erasures.since_last_time(memory):
                    self._histogram.record(seconds, self.attributes)
                self._found = open_cases(memory)
            return


class _Instruments:
    def __init__(self, api: Any, meter: Any) -> None:
        self._observation = api.Observation
        self._watches: dict[str, _Watch] = {}
        meter.create_observable_gauge("unghost.cases.open", [self._open], "{case}", "Forgets that are not complete")
        meter.create_observable_gauge("unghost.cases.oldest_age", [self._oldest], "s", "Age of the oldest open case")
        self._histogram = meter.create_histogram(
            "unghost.erasure.duration",
            "s",
            "Time from a forget to the receipt that says erased",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )

    def add(self, memory: Memory) -> None:
        identity = home_id(memory)
        watch = self._watches.setdefault(identity, _Watch(memory, identity, self._histogram))
        if memory not in watch.memories:
            watch.memories.append(memory)

    def _open(self, options: object) -> Iterator[Any]:
        for attributes, cases in self._readings("open"):
            for status, count in cases.by_status.items():
                yield self._observation(count, attributes | {"unghost.status": status.value})

    def _oldest(self, options: object) -> Iterator[Any]:
        for attributes, cases in self._readings("oldest"):
            yield self._observation(cases.oldest_age, attributes)

    def _readings(self, gauge: str) -> Iterator[tuple[dict[str, str], OpenCases]]:
        for watch in list(self._watches.values()):
            if cases := watch.cases(gauge):
                yield watch.attributes, cases


_instruments: "weakref.WeakKeyDictionary[object, _Instruments]" = weakref.WeakKeyDictionary()
_registering = threading.Lock()
