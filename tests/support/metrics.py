"""Serves an app in this process, and reads its metrics with Prometheus's own parser."""

from contextlib import contextmanager
from unittest.mock import patch

from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

import tellask
from tellask.actors.services.metrics import meter

from . import WAIT


class Scraped(dict):
    """By name, without the prefix, and labels."""

    def __init__(self, text):
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                key = sample.name.removeprefix("tellask_"), frozenset(sample.labels.items())
                assert key not in self
                self[key] = sample.value

    def __call__(self, name, **labels):
        """The sum of the series that have these labels, or None if there is none."""
        found = [value for (each, its), value in self.items() if each == name and labels.items() <= its]
        return sum(found) if found else None

    def by(self, name, label, **labels):
        """The sums that are not 0, by one label."""
        values = {dict(its)[label] for each, its in self if each == name}
        return {value: total for value in values if (total := self(name, **labels, **{label: value}))}


class Served(TestClient):
    @property
    def system(self):
        return self.app.system

    def scrape(self, **options):
        response = self.get("/metrics", **options)
        assert response.status_code == 200, response.text
        return Scraped(response.text)


@contextmanager
def serving(*topologies, store="memory", models=None, system=None, **options):
    """Each scrape waits for a count of its own, however slow the machine is."""
    made = tellask.System(store, models, **system or {})
    app = tellask.App(*topologies, system=made, a2a=False, grace=0, **options)
    with patch.multiple(meter, WAIT_SECONDS=WAIT, QUICK_SECONDS=WAIT), Served(app, "http://localhost") as client:
        yield client
