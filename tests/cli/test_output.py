import subprocess
import sys

import pytest

from device_plugin.simulate.hosts import write_host


@pytest.fixture
def run(tmp_path):
    write_host("reference", tmp_path)

    def run(line, redirection):
        command = [sys.executable, "-m", "device_plugin", *line.split(), "--host-root", str(tmp_path)]
        return subprocess.run(
            ["sh", "-c", f'"$@" {redirection}', "sh", *command], capture_output=True, text=True, check=False
        )

    return run


@pytest.mark.parametrize(
    "line", ["topology -o json", "plan habana.ai/gaudi=1", "plan --help", "capture -o -"]
)
def test_a_full_disk_gives_one_line_with_the_cause(run, line):
    result = run(line, ">/dev/full")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: cannot write the output: No space left on device.")
    assert len(result.stderr.splitlines()) == 1


def test_a_capture_to_a_closed_output_is_refused(run):
    result = run("capture -o -", ">&-")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: standard output is closed.")
