"""Seeded properties of buckets, crops and the order of the stream."""

import math
from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from train_utils.batches.order import Order, cut_into_batches
from train_utils.loading.buckets import Crop, make_buckets, nearest_bucket

pytestmark = pytest.mark.quick

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
sizes = st.tuples(st.integers(1, 9000), st.integers(1, 9000))
datasets = st.lists(st.tuples(st.integers(0, 4), st.integers(1, 3)), min_size=1, max_size=40)


def test_sdxls_own_buckets_are_among_ours():
    assert {(1024, 1024), (1152, 896), (832, 1216), (1344, 768), (2048, 512)} <= set(make_buckets(1024, 64))


@seeded
@given(st.integers(1, 32), st.sampled_from([8, 32, 64]), sizes)
def test_buckets(steps, step, size):
    buckets = make_buckets(steps * step, step)
    assert all(w % step == h % step == 0 and w * h <= (steps * step) ** 2 and (h, w) in buckets for w, h in buckets)

    def kept(bucket):
        ratio = bucket[0] / bucket[1] / (size[0] / size[1])
        return min(ratio, 1 / ratio)

    assert math.isclose(kept(nearest_bucket(size, buckets)), max(map(kept, buckets)))


@seeded
@given(sizes, st.sampled_from(make_buckets(1024, 64)), st.integers(), st.booleans())
def test_crops_cover_the_bucket_without_distortion(size, bucket, seed, flipped):
    crop = Crop.choose(size, bucket, Random(seed), flipped)
    height, width, top, left, *target = crop.time_ids
    assert (width, height, target) == (*size, [bucket[1], bucket[0]])
    assert 0 <= left <= crop.resized[0] - bucket[0] and 0 <= top <= crop.resized[1] - bucket[1]
    scale = max(bucket[0] / size[0], bucket[1] / size[1])
    assert all(abs(new - old * scale) <= 0.501 for new, old in zip(crop.resized, size, strict=True))


@seeded
@given(datasets, st.integers(1, 9), st.integers(0, 3), st.booleans())
def test_an_epoch_visits_everything_in_full_steps(dataset, per_step, epoch, mix):
    buckets, repeats = zip(*dataset, strict=True)
    order = Order(buckets, repeats, per_step, 0, pad_to=0 if mix else per_step)
    numbers = range(epoch * order.steps_per_epoch + 1, (epoch + 1) * order.steps_per_epoch + 1)
    steps = [order[number] for number in numbers]
    visits = Counter(index for step in steps for index in step)
    assert {len(step) for step in steps} == {per_step}
    assert all(visits[index] >= count for index, count in enumerate(repeats))
    if mix:
        assert visits.total() - sum(repeats) < per_step
    assert sum(len({buckets[i] for i in step}) > 1 for step in steps) <= (len(set(buckets)) if mix else 0)
    fresh = Order(buckets, repeats, per_step, 0, pad_to=0 if mix else per_step)
    assert [fresh[number] for number in reversed(numbers)] == steps[::-1]


def test_a_small_bucket_is_seen_no_more_often_than_the_rest():
    order = Order([0] * 9 + [1], [1] * 10, 4, 0)
    visits = Counter(index for step in range(1, 3001) for index in order[step])
    assert max(visits.values()) / min(visits.values()) < 1.1


@seeded
@given(st.lists(st.integers(0, 30), min_size=1), st.integers(1, 5))
def test_batches_hold_one_bucket_and_lose_nothing(visits, size):
    batches = cut_into_batches(visits, lambda visit: visit % 3, size)
    assert sorted(visit for batch in batches for visit in batch) == sorted(visits)
    assert all(len(batch) <= size and len({visit % 3 for visit in batch}) == 1 for batch in batches)
