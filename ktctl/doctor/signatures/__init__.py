"""The failures that ktctl knows by their messages. Each module holds rules and their signatures."""

from ktctl.doctor.signatures import (
    arguments,
    builds,
    cuda,
    defects,
    gpu,
    harmless,
    host,
    models,
    network,
    packages,
    weights,
)

# Where two signatures match the same text the earlier wins, so the catch-alls come last.
_TOPICS = (harmless, gpu, cuda, models, weights, network, builds, packages, host, arguments, defects)
SIGNATURES = [signature for topic in _TOPICS for signature in topic.SIGNATURES]
