"""What a running server's /metrics says, under the same names for every backend."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from ktctl.deploy.server import ServerHandle
from ktctl.findings import KtctlError

_SECONDS = 3.0
# The bundled server's and the gateway's, llama.cpp's, and SGLang's.
_NAMES = {
    "prompt_tokens": (
        "ktctl_prompt_tokens_total",
        "llamacpp:prompt_tokens_total",
        "sglang:prompt_tokens_total",
    ),
    "generated_tokens": (
        "ktctl_generated_tokens_total",
        "llamacpp:tokens_predicted_total",
        "sglang:generation_tokens_total",
    ),
    "running": ("ktctl_requests_running", "llamacpp:requests_processing", "sglang:num_running_reqs"),
    "waiting": ("ktctl_requests_waiting", "llamacpp:requests_deferred", "sglang:num_queue_reqs"),
    "kv_tokens": ("ktctl_kv_tokens", "sglang:max_total_num_tokens"),
    "kv_used_tokens": ("ktctl_kv_used_tokens", "sglang:num_used_tokens"),
    "expert_hits": ("ktctl_expert_hits_total",),
    "expert_lookups": ("ktctl_expert_lookups_total",),
    "drafted_tokens": ("ktctl_drafted_tokens_total",),
    "accepted_tokens": ("ktctl_accepted_tokens_total",),
}
_BY_KEY = {f"ktctl_key_{name}_total": name for name in ("requests", "prompt_tokens", "generated_tokens")}


@dataclass
class Metrics:
    totals: dict[str, float] = field(default_factory=dict)  # those of `_NAMES` that it has
    by_key: dict[str, dict[str, int]] = field(default_factory=dict)

    def share(self, part: str, whole: str) -> float | None:
        return self.totals.get(part, 0) / self.totals[whole] if self.totals.get(whole) else None


def read_metrics(server: ServerHandle) -> Metrics:
    """Empty if the server has none, or this shell lacks its key."""
    from prometheus_client.parser import text_string_to_metric_families

    sums: dict[str, float] = defaultdict(float)
    metrics = Metrics()
    with suppress(KtctlError, ValueError):
        for family in text_string_to_metric_families(server.client().get("/metrics", _SECONDS)):
            for sample in family.samples:
                sums[sample.name] += sample.value
                if name := _BY_KEY.get(sample.name):
                    counts = metrics.by_key.setdefault(
                        sample.labels["name"], dict.fromkeys(_BY_KEY.values(), 0)
                    )
                    counts[name] = int(sample.value)
    metrics.totals = {key: sums[name] for key, names in _NAMES.items() for name in names if name in sums}
    return metrics
