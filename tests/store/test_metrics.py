"""The OpenTelemetry metrics, through the SDK's own reader."""

import pytest

import unghost
from unghost import metrics

from support import DAY

sdk = pytest.importorskip("opentelemetry.sdk.metrics")
export = pytest.importorskip("opentelemetry.sdk.metrics.export")


@pytest.fixture
def collect(memory):
    reader = export.InMemoryMetricReader()
    provider = sdk.MeterProvider([reader], shutdown_on_exit=False)
    metrics.observe(memory, provider)

    def points():
        data = reader.get_metrics_data()
        found = [m for each in (data.resource_metrics if data else ()) for s in each.scope_metrics for m in s.metrics]
        return {metric.name: metric.data.data_points for metric in found}

    return points


def test_they_follow_a_case_that_another_client_opens_and_closes(collect, home, clock):
    with unghost.open(home, clock=clock) as other:
        other.write_many([("held", 1), ("k", 2)], subjects=["alice"])
        hold = other.hold(key="held")
        assert [other.forget(key).status for key in ("held", "k", "none")] == ["held", "erased", "absent"]
        clock.advance(2 * DAY)
        first = collect()
        other.release(hold)
    second = collect()
    counts = [
        {p.attributes["unghost.status"]: p.value for p in each["unghost.cases.open"] if p.value}
        for each in (first, second)
    ]
    assert counts == [{"held": 1}, {}]
    assert [each["unghost.cases.oldest_age"][0].value for each in (first, second)] == [2 * DAY, 0]
    [durations] = second["unghost.erasure.duration"]
    assert (durations.count, durations.min, durations.max, "alice" in repr(first)) == (2, 0, 2 * DAY, False)


def test_a_closed_memory_reports_nothing_rather_than_no_cases(collect, memory):
    assert "unghost.cases.open" in collect()
    memory.close()
    assert "unghost.cases.open" not in collect()


def test_it_takes_only_a_memory_or_a_guard():
    with pytest.raises(unghost.InvalidInput):
        metrics.observe("./memory")
