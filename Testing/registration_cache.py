"""Registers each phase once for all tests that track the same series and vary only what follows the registration."""

import copy
import hashlib

import pytest

from lungreg.motion.phase_registration import PhaseTracker

_register_phase = PhaseTracker.register_phase


def _hash_volumes(*volumes):
    return tuple((hashlib.sha256(v.array.tobytes()).digest(), v.grid.to_world.tobytes()) for v in volumes)


@pytest.fixture(scope="module")
def cached_phase_registration():
    """The key holds every input of `register_phase`, so a cached result is the one that it would compute."""
    cache = {}

    def register_phase(tracker, moving, chain, progress):
        volumes = tracker.fixed.source, moving.source, chain.lungs, *chain.warm_start.flows
        key = _hash_volumes(*volumes), tracker.method, repr(tracker.flow), tracker.seed
        if key not in cache:
            result = _register_phase(tracker, moving, chain, progress)
            cache[key] = result, chain.lungs, copy.deepcopy(chain.warm_start.flows)
        result, chain.lungs, flows = cache[key]
        chain.warm_start.flows = copy.deepcopy(flows)
        progress(1)
        return result

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(PhaseTracker, "register_phase", register_phase)
        yield
