import pytest

from tests.validators import Event, Violation, check_atomic, check_equal, check_once, check_well_formed

WRITTEN = [Event("c", 1, 10), Event("u", 1, 11), Event("u", 1, 12), Event("d", 1, 12), Event("c", 1, 13)]
READ = Event("r", 1, 11)


def test_a_read_followed_by_all_later_changes_passes():
    check_once(WRITTEN, [READ, *WRITTEN[2:]])
    check_well_formed([READ, *WRITTEN[2:]])


@pytest.mark.parametrize(
    "received",
    [[], [READ, *WRITTEN[3:]], [READ, *WRITTEN[1:]], [READ, *WRITTEN[2:4]], [Event("r", 1, 99)]],
    ids=["nothing", "one lost", "one repeated", "the last lost", "invented"],
)
def test_g2_catches(received):
    with pytest.raises(Violation):
        check_once(WRITTEN, received)


@pytest.mark.parametrize("received", [[READ, READ], [READ, WRITTEN[0]], WRITTEN[1:], [READ, Event("t"), WRITTEN[3]]])
def test_g3_catches_an_operation_on_a_row_in_the_wrong_state(received):
    with pytest.raises(Violation):
        check_well_formed(received)


def test_g1_counts_copies_and_g4_wants_one_moment():
    with pytest.raises(Violation):
        check_equal([1], [1, 1])
    with pytest.raises(Violation):
        check_atomic([{"a": 1, "b": 1}, {"a": 2, "b": 2}], {"a": 2, "b": 1})
