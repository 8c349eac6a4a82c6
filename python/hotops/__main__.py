"""The command line: python -m hotops."""

import argparse

from hotops import build_info


def _print_info() -> None:
    for name, value in build_info().items():
        text = " ".join(value) if isinstance(value, list) else value
        print(f"{name.replace('_', ' '):<20}{text or 'none'}")


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hotops")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="print the build's facts").set_defaults(run=_print_info)
    parser.parse_args().run()


if __name__ == "__main__":
    _main()
