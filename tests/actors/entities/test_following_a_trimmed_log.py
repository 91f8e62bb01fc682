from itertools import islice

from support import WAIT, events
from support.entities import Handler, collect, entities

BOXES = entities(box=Handler(collect, keep="1d"))


def test_a_reader_whose_place_is_trimmed_goes_on_at_the_first_event_that_is_kept(system, clock):
    box = system.entity(BOXES, "box", "k")
    box.ask("a").get(WAIT)
    first_run = events(system, box.session)
    with system.subscribe(box.session) as behind:
        assert list(islice(behind, len(first_run))) == first_run
        for message in "bc":
            box.ask(message).get(WAIT)
        whole = events(system, box.session)
        with system.subscribe(box.session, 2) as unread:
            clock.advance(2 * 86400).get(WAIT)
            box.ask("d").get(WAIT)
            kept = events(system, box.session)
            assert (kept[0].kind, kept[0].input) == ("run_started", "c")
            assert list(islice(unread, len(kept))) == kept
        # This one was handed every event as it was committed, so it misses none.
        rest = whole[len(first_run) :] + [event for event in kept if event.seq > whole[-1].seq]
        assert list(islice(behind, len(rest))) == rest


def test_a_reader_of_another_systems_log_does_not_take_a_trim_for_a_deletion(system, store, clock):
    box = system.entity(BOXES, "box", "k")
    box.ask("a").get(WAIT)
    with type(system)(store) as other, other.subscribe(box.session) as reader:
        first_run = events(system, box.session)
        assert list(islice(reader, len(first_run))) == first_run
        for message in "bc":
            box.ask(message).get(WAIT)
        clock.advance(2 * 86400).get(WAIT)
        kept = events(system, box.session)
        assert list(islice(reader, len(kept))) == kept
