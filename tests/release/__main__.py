import os
import sys

from .surface import record
from support import ROOT

if len(sys.argv) != 2:
    sys.exit("Usage: PYTHONPATH=tests python -m release NAME")
os.environ.update(LANGSMITH_TRACING="false", MEM0_TELEMETRY="False", OPENAI_AGENTS_DISABLE_TRACING="1")
try:
    print(record(sys.argv[1], ROOT / "tests/fixtures"))
except FileExistsError as error:
    sys.exit(str(error))
