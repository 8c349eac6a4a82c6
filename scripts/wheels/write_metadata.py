"""Ties an unpacked wheel to the torch that it was built against, and adds its libraries' licenses.

Usage: python scripts/wheels/write_metadata.py UNPACKED_WHEEL
"""

import re
import shutil
import sys
from pathlib import Path

# The Debian packages whose code is linked into the extension.
LINKED_PACKAGES = [
    "libpcre2-dev",
    "libutf8proc-dev",
    "libxxhash-dev",
    "nlohmann-json3-dev",
]


def replace_line(text: str, pattern: str, line: str) -> str:
    text, count = re.subn(f"^{pattern}$", line, text, count=1, flags=re.MULTILINE)
    if count == 0:
        raise SystemExit(f"The wheel's METADATA has no line that matches {pattern}")
    return text


def main(root: Path) -> None:
    # The wheel's own code supplies the label, so that its name and its import error agree.
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(root))
    from hotops._build_facts import TORCH, TORCH_CUDA, VERSION
    from hotops._rebuild import wheel_label

    version = f"{VERSION}+{wheel_label(TORCH, TORCH_CUDA)}"
    dist_info = (root / f"hotops-{VERSION}.dist-info").rename(root / f"hotops-{version}.dist-info")

    # PyPI's torch has no "+cu130" in its package version, so only the import can check that part.
    requirement = f"torch=={TORCH.partition('+')[0]}"
    metadata = (dist_info / "METADATA").read_text(encoding="utf-8")
    metadata = replace_line(metadata, "Version: .*", f"Version: {version}")
    metadata = replace_line(metadata, "Requires-Dist: torch>=.*", f"Requires-Dist: {requirement}")
    (dist_info / "METADATA").write_text(metadata, encoding="utf-8")

    licenses = dist_info / "licenses"
    licenses.mkdir(exist_ok=True)
    for package in LINKED_PACKAGES:
        notice = Path("/usr/share/doc", package, "copyright")
        if not notice.exists():
            raise SystemExit(f"{notice} is missing. Build wheels on Debian or Ubuntu.")
        shutil.copyfile(notice, licenses / package.removesuffix("-dev"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
