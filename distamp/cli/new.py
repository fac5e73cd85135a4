"""`distamp new`: copies the template's files into a project of the user's own."""

import shlex
from pathlib import Path

from distamp.errors import DistampError

TEMPLATE = Path(__file__).parents[1] / "template"


def new_project(folder: Path) -> None:
    sources = [TEMPLATE / "train.py", *TEMPLATE.glob("configs/*.yaml"), *TEMPLATE.glob("launch/*")]
    copies = {folder / source.relative_to(TEMPLATE): source.read_bytes() for source in sources}
    try:
        for path in copies:
            if path.exists() or path.is_symlink():
                raise DistampError(f"{path} exists already, so nothing was written; name another folder")
        for path, content in copies.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o777 if content.startswith(b"#!") else 0o666)
            path.write_bytes(content)
    except OSError as error:
        raise DistampError(f"cannot write {error.filename}: {error.strerror}") from None
    print(f"wrote {len(copies)} files. To train the quickstart:\n  cd {shlex.quote(str(folder))} && launch/local.sh")
