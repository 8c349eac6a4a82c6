"""python -m hotops info: how the extension was built."""

import argparse

from hotops import build_info


def run(_: argparse.Namespace) -> None:
    for name, value in build_info().items():
        text = " ".join(value) if isinstance(value, list) else value
        print(f"{name.replace('_', ' '):<20}{text or 'none'}")
