"""Diagnosing a log that a test wrote."""

import io

from ktctl.doctor.logs import diagnose_log


def diagnose(log, *arguments, **options):
    return diagnose_log(io.BytesIO(log.encode() if isinstance(log, str) else log), *arguments, **options)


def ids(findings, severity=None):
    return [finding.id for finding in findings if severity in (None, finding.severity)]
