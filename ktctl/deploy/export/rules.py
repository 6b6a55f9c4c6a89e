"""What stands in the way of an export, or must be done before it works."""

from ktctl.findings import Kind, Rule, Severity

SECRET_ARGUMENT = Rule(
    "export-secret-argument",
    Kind.SECURITY,
    "extra_args holds a key or a password, which an export would write out.",
    "Pass it as a variable in `env`, or use server.api_key_env. Exports refer to those by name.",
)
NEEDS_LOCK = Rule(
    "export-needs-lock",
    Kind.DEPLOYMENT,
    "The unit runs `ktctl up --locked`, and the profile has no lock file that matches this machine.",
    "Run `ktctl pull PROFILE` on the machine that will run the unit, before starting it.",
    Severity.WARNING,
)
NEEDS_PULL = Rule(
    "export-needs-pull",
    Kind.DEPLOYMENT,
    "The script starts the backend directly, and its runtime or weights are not on this machine yet.",
    "Run `ktctl pull PROFILE`, then export again.",
    Severity.WARNING,
)
HOST_PATH = Rule(
    "export-host-path",
    Kind.DEPLOYMENT,
    "The profile names local files, which a pod can mount only if every node has them at that path.",
    "Copy them to each node, replace the hostPath volume with a shared one, or use a Hub id.",
    Severity.WARNING,
)
RUNTIME_LEFT_OUT = Rule(
    "export-runtime-left-out",
    Kind.DEPLOYMENT,
    "runtime.path is on this machine and not in the image, so the container installs its own runtime.",
    "To keep yours, build an image that has ktctl and that path, and set runtime.image.",
    Severity.WARNING,
)
