"""Measures tilefuse beside its peers. docs/performance.md gives the method."""

import os

from tools.environment import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)
