import subprocess
import sys


def test_commands_that_seldom_use_scipy_do_not_import_its_solvers():
    script = (
        "from barreleye import check_data, detect, dewarp, evaluate, export, fit_lens, report; "
        "import sys; sys.exit('scipy.optimize' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
