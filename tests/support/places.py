"""Where the project and its stored samples are."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FORMATS = ROOT / "tests" / "formats"
