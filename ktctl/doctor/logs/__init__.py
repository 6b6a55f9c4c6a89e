"""Naming the cause of a failure from a log."""

from ktctl.doctor.logs.diagnosis import diagnose_log

__all__ = ["diagnose_log"]
