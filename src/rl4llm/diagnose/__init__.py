"""Whether a real run is learning, from the files that it wrote. It needs no torch."""

from rl4llm.diagnose.run import Diagnosis, diagnose

__all__ = ["Diagnosis", "diagnose"]
