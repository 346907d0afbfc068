import subprocess
import zipfile

import pytest

from normlab.client.snapshot import take_snapshot
from normlab.errors import TooLarge
from tests.scripts.conftest import write

KEY = "-----BEGIN " + "OPENSSH PRIVATE KEY-----\n" + "b3BlbnNzaC1rZXktdjEAAAAA\n"


def git(folder, *arguments):
    subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize("is_repository", [True, False])
def test_it_has_new_files_and_no_secrets_environments_or_ignored_files(tmp_path, is_repository):
    kept = {
        "train.py": "",
        ".gitignore": "data/\n*.pt\n",
        "env/gym.py": "",
        "é ü/x.py": "",
        "lib/.gitignore": "tmp",
    }
    secret = {".env": "", "lib/.env.prod": "", "id_ed25519": "", "deploy": KEY, ".aws/credentials": ""}
    quiet = {
        "data/a": "",
        "lib/m.pt": "",
        "lib/tmp": "",
        "any/pyvenv.cfg": "",
        "normlab-data/normlab.sqlite": "",
    }
    write(tmp_path, kept | secret | quiet)
    if is_repository:
        git(tmp_path, "init")
        git(tmp_path, "add", "train.py", ".env")
    snapshot = take_snapshot(tmp_path)
    assert snapshot.files.keys() == kept.keys()
    assert snapshot.left_out.keys() == {".env", "lib/.env.prod", "id_ed25519", "deploy", ".aws"}


def test_nested_repositories_links_and_files_that_git_tracks_anyway_are_not_lost(tmp_path):
    files = {".gitignore": "*.csv\nscratch/", "a.csv": "", "b.csv": "", "sub/.gitignore": "no", "sub/no": ""}
    project = write(tmp_path / "project", files | {"sub/yes.py": "", "scratch/try.py": ""})
    write(tmp_path, {"shared/tools.py": ""})
    for name, target in {"shared": "../shared", "loop": "..", "broken": "nowhere"}.items():
        (project / name).symlink_to(target)
    git(project, "init")
    git(project, "add", "--force", "a.csv")
    git(project / "sub", "init")
    snapshot = take_snapshot(project)
    assert snapshot.files.keys() == {".gitignore", "a.csv", "sub/.gitignore", "sub/yes.py", "shared/tools.py"}
    assert snapshot.left_out.keys() == {"loop", "broken"}
    assert take_snapshot(project / "scratch").files.keys() == {"try.py"}
    assert take_snapshot(project / "sub").files.keys() == {".gitignore", "yes.py"}


def test_the_same_files_give_the_same_zip_and_programs_stay_programs(tmp_path):
    for name in ("a", "b"):
        (write(tmp_path / name, {"run.sh": "true", "x": ""}) / "run.sh").chmod(0o700)
        take_snapshot(tmp_path / name).write(tmp_path / f"{name}.zip")
    assert (tmp_path / "a.zip").read_bytes() == (tmp_path / "b.zip").read_bytes()
    assert zipfile.ZipFile(tmp_path / "a.zip").getinfo("run.sh").external_attr >> 16 == 0o100755


def test_a_large_folder_is_refused_with_its_largest_files(tmp_path):
    with (write(tmp_path, {"train.py": "1"}) / "weights.pt").open("wb") as file:
        file.truncate(2_000_000_000)
    with pytest.raises(TooLarge, match=r"may have 100 MB.*largest are weights.pt \(2.0 GB\), train.py"):
        take_snapshot(tmp_path)
