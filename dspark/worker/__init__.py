"""Slot management on top of the ops, for callers without their own."""

from dspark.constants import Fault
from dspark.worker.handoff import Handoff
from dspark.worker.worker import Worker

__all__ = ["Fault", "Handoff", "Worker"]
