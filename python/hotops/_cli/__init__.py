"""The commands of `python -m hotops`, one file each. They parse arguments and call the library."""
