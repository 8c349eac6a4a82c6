"""Which ops a call runs."""

import torch


def op_names(function):
    """With their namespaces, as the profiler sees them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events()}
