"""Whom a series of deaths is blamed on."""

import math

import pytest

from tokenlift.scheduling.suspicion import Suspicion


def test_a_request_that_goes_on_between_deaths_is_never_a_suspect():
    suspicion = Suspicion()
    for num_output_tokens in (0, 20, 40, 60, 80):
        suspicion.note_death(num_output_tokens, num_alike=1)
        assert not suspicion.is_guilty and not suspicion.quarantine(num_output_tokens)


@pytest.mark.parametrize("num_requests", [1, 2, 12, 256])
def test_halving_finds_the_killer_and_clears_the_others(num_requests):
    records = [Suspicion() for _ in range(num_requests)]
    batch, killer, num_deaths = records, records[-1], 0
    while not killer.is_guilty:
        num_deaths += 1
        for one in batch:
            one.note_death(5, len(batch))
        if quarantine := killer.quarantine(5):
            batch = batch[-quarantine.batch_limit :]
    assert [one.is_guilty for one in records].count(True) == 1
    assert num_deaths == 2 + max(1, math.ceil(math.log2(num_requests)))


def test_a_suspect_that_goes_on_leaves_its_quarantine():
    suspicion = Suspicion()
    for _ in range(2):
        suspicion.note_death(5, num_alike=1)
    assert suspicion.quarantine(5) == (1, 9) and suspicion.quarantine(9) is None
    suspicion.note_death(9, num_alike=1)
    assert not suspicion.is_guilty and suspicion.quarantine(9) is None


def test_only_two_lost_nodes_in_a_row_are_excused():
    suspicion = Suspicion()
    for num_output_tokens in (0, 50):
        suspicion.note_death(num_output_tokens, num_alike=1)
        assert [suspicion.excuse() for _ in range(4)] == [True, True, False, False]


def test_a_request_that_kills_every_few_tokens_is_found_too():
    suspicion = Suspicion()
    for num_output_tokens in range(0, 140, 20):
        assert not suspicion.is_guilty
        suspicion.note_death(num_output_tokens, num_alike=1)
    assert suspicion.is_guilty
