"""Which ops a call runs."""

from collections import Counter

import torch


def op_counts(function):
    """By their names with namespaces, as the profiler sees them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return Counter(event.name for event in profile.events())


def op_names(function):
    return set(op_counts(function))
