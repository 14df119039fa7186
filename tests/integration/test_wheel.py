import subprocess
import sys
import zipfile

from tests.integration.harness import REPOSITORY


def test_the_wheel_holds_every_file_of_both_source_roots(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, REPOSITORY]
    subprocess.run(build, check=True, capture_output=True)

    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {
        str(file.relative_to(root))
        for root in (REPOSITORY / "streaming", REPOSITORY / "connectors")
        for file in root.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
