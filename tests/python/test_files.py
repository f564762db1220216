"""Every file that a command writes is written whole, or not at all."""

import os
from pathlib import Path

import pytest
from running import run_python

import octavo

# A limit on the size of files stands for a full disk.
ON_A_FULL_DISK = """
import resource, sys
from octavo._cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
sys.exit(main(sys.argv[1:]))
"""
THROUGHPUT = ["--input-len=4", "--output-len=2", "--num-prompts=1", "--num-gpu-blocks-override=16"]


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (["calibrate"], ["--num-tokens=64", "--output"]),
        (["bench", "throughput"], [*THROUGHPUT, "--json"]),
    ],
)
def test_a_failed_write_spares_the_old_file_and_names_it(tiny_model, tmp_path, command, flags):
    old = tmp_path / "old.json"
    old.write_text("precious")
    arguments = (*command, tiny_model, "--device=cpu", *flags, old)
    status, _, err = run_python("-B", "-c", ON_A_FULL_DISK, *arguments)
    assert status == 1 and str(old) in err.splitlines()[-1]
    assert old.read_text() == "precious" and list(tmp_path.iterdir()) == [old]


def test_links_modes_and_pipes_are_respected(tmp_path):
    from octavo._files import write_whole

    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    write_whole(link, "new")
    assert link.is_symlink() and (real.read_text(), real.stat().st_mode & 0o777) == ("new", 0o600)

    reader, writer = os.pipe()
    write_whole(Path(f"/dev/fd/{writer}"), "piped")
    assert os.read(reader, 9) == b"piped"
    os.close(reader)
    os.close(writer)


def test_a_file_that_cannot_be_replaced_is_written_in_place(tmp_path, monkeypatch):
    from octavo._files import write_whole

    path = tmp_path / "mounted"
    path.write_text("a longer text")
    inode = path.stat().st_ino
    monkeypatch.setattr(os, "access", lambda *_: False)
    write_whole(path, "new")
    assert (path.read_text(), path.stat().st_ino) == ("new", inode)


def test_nothing_else_in_the_package_writes_a_file():
    calls = (".write_text(", ".write_bytes(", ".savefig(", "json.dump(", '.open("w')
    sources = Path(octavo.__file__).parent.rglob("*.py")
    writers = {path.name for path in sources if any(call in path.read_text() for call in calls)}
    assert writers == {"_files.py", "_pictures.py"}
