"""Run the benchmarks, each in a fresh interpreter, and print their figures as rows of a table."""

import argparse
import subprocess
import sys

from benchmarks.support.measure import ROOT

FILES = [path for path in sorted((ROOT / "benchmarks").glob("*/*.py")) if "\ndef main(" in path.read_text()]
NAMES = {path.stem: f"benchmarks.{path.parent.name}.{path.stem}" for path in FILES}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; by default all")
parser.add_argument("--quick", action="store_true", help="small sizes, to check that they run; targets do not apply")
args = parser.parse_args()
if unknown := set(args.names) - set(NAMES):
    parser.error(f"there is no benchmark {', '.join(unknown)}")

failed = []
for name in args.names or NAMES:
    print(f"\n## {name}\n\n| Measure | Result | Target | |\n|---|---|---|---|", flush=True)
    quiet = "import fastprogress.fastprogress as bars; bars.NO_BAR = True"
    code = f"{quiet}; from {NAMES[name]} import main; main(quick={args.quick})"
    if subprocess.run([sys.executable, "-W", "ignore", "-c", code], cwd=ROOT).returncode:
        failed.append(name)
sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)
