import shutil
from pathlib import Path

import pytest
from shop import SHOP
from support import events

import tellask
from tellask.testing import Departure, replay


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("format*.db")), ids=lambda path: path.stem)
def test_the_logs_of_earlier_releases_replay(path, tmp_path):
    changed = SHOP.replace(agents={**SHOP.agents, "price": tellask.Function(run=lambda ctx, item: 0, tells=["total"])})
    with tellask.System(shutil.copy(path, tmp_path)) as system:
        assert replay(SHOP, unfinished=system).runs == 2
        assert replay(SHOP, events(system, "finished")).runs == 2
        with pytest.raises(Departure) as raised:
            replay(changed, unfinished=system)
        assert [(each.session, each.branch) for each in raised.value.findings] == [
            ("interrupted", "main/each/price[0]")
        ]
        with pytest.raises(Departure, match="departed: 2"):
            replay(changed, events(system, "finished"))
