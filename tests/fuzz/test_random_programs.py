"""Random torch programs against eager torch. `make fuzz` tries many."""

import random

import pytest
from against_eager import check_seed

SHARDS = 4
QUICK = 16


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_programs(shard, request):
    asked = request.config.getoption("--programs")
    first = random.randrange(10**9) if asked else shard * QUICK // SHARDS
    verdicts = list(map(check_seed, range(first, first - (-(asked or QUICK) // SHARDS))))
    assert len(verdicts) - verdicts.count("same") <= 2 + len(verdicts) / 8
