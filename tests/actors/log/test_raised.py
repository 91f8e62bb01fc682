import pytest

from tellask import Failure, Refused, StepError
from tellask.actors.log.raised import Raised
from tellask.topology.values import encode


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("tellask.actors.errors:Refused", Refused),
        ("tellask.a.module.that.is.gone:Refused", Refused),
        ("users.module:Refused", StepError),
    ],
)
def test_one_of_our_exceptions_is_found_after_it_has_moved(stored, expected):
    error = Raised((stored,), encode(["no"]), encode({})).rebuild(Failure("Refused", "no"))
    assert type(error) is expected
