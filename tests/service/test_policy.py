"""What the policy promises, on queues that hypothesis makes up."""

from dataclasses import replace
from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onecard.store.policy import HALF_LIFE, PATIENCE, USEFUL_PART, Claim, Share, next_turn
from onecard.store.rehearsal import Rehearsal

MINUTE, HOUR = 60, 3600
SLICE = 15 * MINUTE
NOW = 10**6
PEOPLE = "abcd"
ROUNDING = 0.01

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
lengths = st.integers(1, 20 * MINUTE) | st.integers(1, 8 * HOUR)
shares = st.dictionaries(
    st.sampled_from(PEOPLE),
    st.builds(Share, seconds=st.integers(0, 30 * HOUR), left_at=st.integers(0, NOW - 1), turn_seconds=st.just(SLICE)),
)


def claims_of(*jobs):
    """Each is an owner and a length, and optionally when it arrives and its priority."""

    def claim(place, owner, seconds, after=0, priority=0):
        return Claim(
            job=f"{owner}{place}",
            owner=owner,
            place=place,
            queued_at=NOW + after,
            seconds_left=seconds,
            priority=priority,
        )

    return [claim(place, *job) for place, job in enumerate(jobs)]


def queues(priorities=(0,), people=PEOPLE):
    job = st.tuples(st.sampled_from(people), lengths, st.integers(0, 3 * HOUR), st.sampled_from(priorities))
    return st.lists(job, min_size=1, max_size=12).map(lambda jobs: claims_of(*jobs))


def play(claims, shares=None, switch=0):
    return Rehearsal(claims, shares or {}, NOW, SLICE, switch_seconds=switch).spells()


def stays(spells):
    """Each job's unbroken times on the card, as (job, start, end)."""
    runs = (list(run) for _, run in groupby(spells, lambda spell: spell.claim.job))
    return [(run[0].claim.job, run[0].start, run[-1].end) for run in runs]


def waits(claims, spells, owner):
    """The spans in which they had a job in the queue and none on the card."""
    own, ended, left_at = [spell for spell in spells if spell.claim.owner == owner], {}, NOW
    for spell in own:
        ended[spell.claim.job] = spell.end
    for spell in own:
        arrival = min(claim.queued_at for claim in claims if ended.get(claim.job, 0) > spell.start)
        yield max(left_at, arrival), spell.start
        left_at = spell.end


def time_of(spells, owner, start, end):
    return sum(max(0, min(end, one.end) - max(start, one.start)) for one in spells if one.claim.owner == owner)


@quick
@given(queues(), shares, st.integers(0, 2 * MINUTE))
def test_while_someone_waits_each_other_person_has_one_slice_at_most(claims, shares, switch):
    spells = play(claims, shares, switch)
    for owner in PEOPLE:
        for start, end in waits(claims, spells, owner):
            assert max(time_of(spells, other, start, end) for other in PEOPLE) <= SLICE + ROUNDING


@quick
@given(st.lists(lengths, min_size=50, max_size=50), st.integers(0, 2 * HOUR))
def test_fifty_jobs_delay_even_a_heavier_user_by_one_slice_at_most(fifty, after):
    claims = claims_of(*(("a", min(seconds, HOUR)) for seconds in fifty), ("b", 5 * MINUTE, after))
    spells = play(claims, {"b": Share(seconds=30 * HOUR, left_at=NOW - 1, turn_seconds=SLICE)})
    assert next(spell.start for spell in spells if spell.claim.owner == "b") - (NOW + after) <= SLICE + ROUNDING


@quick
@given(queues(priorities=(-1, 0, 5)), shares)
def test_nobody_starves_under_any_priorities(claims, shares):
    spells = play(claims, shares)
    longest = max(end - start for owner in PEOPLE for start, end in waits(claims, spells, owner))
    assert longest <= PATIENCE + (len(PEOPLE) - 1) * SLICE + ROUNDING


@quick
@given(queues(priorities=(0, 1)), shares)
def test_the_card_never_idles_or_thrashes_and_all_work_is_done(claims, shares):
    spells = play(claims, shares)
    ends = {spell.claim.job: spell.end for spell in spells}
    assert sum(spell.end - spell.start for spell in spells) == pytest.approx(sum(c.seconds_left for c in claims))
    for before, after in pairwise(spells):
        assert after.start == max(before.end, min(c.queued_at for c in claims if ends[c.job] > before.end))
    for job, start, end in stays(spells):
        assert end == ends[job] or end - start >= USEFUL_PART * SLICE - ROUNDING


@quick
@given(queues(priorities=(0, 1)), shares, st.randoms())
def test_the_top_priority_goes_first_and_in_it_the_lightest_user_in_any_order_of_input(claims, shares, random):
    claims = [replace(claim, queued_at=NOW) for claim in claims]
    turn = next_turn(claims, shares, NOW, SLICE)
    top = [claim for claim in claims if claim.priority == max(claim.priority for claim in claims)]
    assert turn.claim == min(top, key=lambda claim: (shares.get(claim.owner, Share()).recent(NOW), claim.place))
    assert next_turn(random.sample(claims, len(claims)), shares, NOW, SLICE) == turn


@quick
@given(st.lists(st.integers(HOUR, 12 * HOUR), min_size=2, max_size=4))
def test_one_persons_long_jobs_run_in_their_order_and_never_swap(hours):
    claims = claims_of(*(("a", seconds) for seconds in hours))
    assert [job for job, *_ in stays(play(claims))] == [claim.job for claim in claims]


@quick
@given(st.integers(0, 6 * HOUR))
def test_a_five_minute_job_passes_its_owners_night_of_ppo(after):
    spells = play(claims_of(("a", 10 * HOUR), ("a", 10 * HOUR), ("a", 5 * MINUTE, after)))
    assert next(spell.start for spell in spells if spell.claim.job == "a2") <= NOW + max(after, SLICE) + ROUNDING


def test_a_stream_of_its_owners_short_jobs_does_not_starve_a_long_one():
    spells = play(claims_of(("a", 10 * HOUR), *[("a", 10 * MINUTE)] * 100))
    gaps = [after[1] - before[2] for before, after in pairwise(stay for stay in stays(spells) if stay[0] == "a0")]
    assert len(gaps) > 3 and max(gaps) <= PATIENCE + 10 * MINUTE


def test_short_jobs_fill_their_owners_slice_and_do_not_get_one_turn_each():
    spells = play(claims_of(("b", 10 * HOUR), *[("a", MINUTE)] * 28), {"b": Share(seconds=9 * HOUR, left_at=NOW - 1)})
    assert [len(list(run)) for owner, run in groupby(spell.claim.owner for spell in spells) if owner == "a"] == [14, 14]


def test_gpu_time_halves_in_a_day_however_it_was_recorded():
    whole, halves = Share().after(HOUR, NOW), Share().after(HOUR / 2, NOW - HOUR / 2).after(HOUR / 2, NOW)
    assert whole.recent(NOW) == pytest.approx(halves.recent(NOW)) == pytest.approx(HOUR, rel=0.02)
    assert whole.recent(NOW + HALF_LIFE) == pytest.approx(whole.recent(NOW) / 2)


def test_an_estimate_reaches_the_end_of_months_of_work():
    claims = claims_of(*((PEOPLE[place % 4], 8 * HOUR) for place in range(200)))
    starts = Rehearsal(claims, {}, NOW, SLICE).starts()
    assert list(starts.values())[:4] == [NOW + turn * SLICE for turn in range(4)]
    assert (len(starts), max(starts.values()) - NOW) == (200, pytest.approx(198 * 8 * HOUR, rel=0.02))


@quick
@given(queues(priorities=(0, 1)), shares, st.integers(2, 4))
def test_on_several_cards_a_job_has_one_at_a_time_and_none_idles_while_a_job_waits(claims, shares, cards):
    spells = Rehearsal(claims, shares, NOW, SLICE, cards=cards).spells()
    ends = {spell.claim.job: spell.end for spell in spells}
    assert sum(spell.end - spell.start for spell in spells) == pytest.approx(sum(c.seconds_left for c in claims))
    for moment in {*(spell.end for spell in spells), *(claim.queued_at for claim in claims)}:
        running = [spell.claim.job for spell in spells if spell.start <= moment < spell.end]
        present = sum(claim.queued_at <= moment < ends[claim.job] for claim in claims)
        assert len(running) == len(set(running)) == min(cards, present)


@quick
@given(st.integers(2, 5), st.integers(2, 4))
def test_people_with_work_for_every_card_get_equal_time_on_them(cards, people):
    claims = claims_of(*((owner, 12 * HOUR) for owner in PEOPLE[:people] for _ in range(cards)))
    spells = Rehearsal(claims, {}, NOW, SLICE, cards=cards).spells()
    times = [time_of(spells, owner, NOW, NOW + 10 * HOUR) for owner in PEOPLE[:people]]
    assert max(times) - min(times) <= 2 * SLICE
