"""What can go wrong in the life of a deployment."""

from ktctl.findings import Kind, Rule, Severity

NO_SUCH_DEPLOYMENT = Rule(
    "no-such-deployment",
    Kind.DEPLOYMENT,
    "No deployment has that name.",
    "`ktctl status --all` lists them, and `ktctl up PROFILE -d` starts one. Is KTCTL_HOME the same?",
)
NOT_RUNNING = Rule(
    "not-running",
    Kind.DEPLOYMENT,
    "The deployment is not running.",
    "Start it with `ktctl up PROFILE -d`.",
)
STILL_STARTING = Rule(
    "still-starting",
    Kind.DEPLOYMENT,
    "The server is still loading.",
    "Wait for it: `ktctl up PROFILE -d` returns when it is verified, and `ktctl logs NAME -f` follows it.",
)
KEY_NOT_SET = Rule(
    "api-key-not-set",
    Kind.SECURITY,
    "The variable that server.api_key_env names does not hold a usable key.",
    "Export it in this shell. A key is printable ASCII without spaces or commas.",
)
PORT_CLAIMED = Rule(
    "port-claimed",
    Kind.PORT_NETWORK,
    "Another deployment took the port while this one was being prepared.",
    "Give this profile its own server.port, or stop the other with `ktctl down NAME`.",
)
BACKEND_EXITED = Rule(
    "backend-exited",
    Kind.DEPLOYMENT,
    "The backend ended without being asked to.",
    "`ktctl logs NAME` shows its whole log, and `ktctl up PROFILE -d` starts it again.",
)
BACKEND_STALLED = Rule(
    "backend-stalled",
    Kind.DEPLOYMENT,
    "The backend is alive but makes no progress.",
    "`ktctl up PROFILE -d` starts it afresh. If it only waits for slow storage, raise KTCTL_STALL_SECONDS.",
)
BACKEND_LOST = Rule(
    "backend-lost",
    Kind.DEPLOYMENT,
    "The server is gone and left no exit status: the machine restarted, or its supervisor was killed.",
    "`ktctl up PROFILE -d` starts it again. `ktctl export PROFILE --to systemd` makes it start at boot.",
    Severity.WARNING,
)
STOPPED_MEANWHILE = Rule(
    "stopped-meanwhile",
    Kind.DEPLOYMENT,
    "Another command stopped the server.",
    "Start it again with `ktctl up PROFILE -d`.",
)
WILL_NOT_STOP = Rule(
    "will-not-stop",
    Kind.DEPLOYMENT,
    "A process outlived SIGKILL, so it is stuck in the kernel.",
    "Look in `dmesg` for a hung disk, network mount or GPU driver, then run `ktctl down NAME` again.",
)
LOCK_DRIFT = Rule(
    "lock-drift",
    Kind.DEPLOYMENT,
    "With --locked, the lock file is missing or no longer matches the profile, machine, model or runtime.",
    "Run `ktctl up PROFILE` or `ktctl pull PROFILE` without --locked to accept the change and record it.",
)
LOCKED_WEIGHTS_DIFFER = Rule(
    "locked-weights-differ",
    Kind.WEIGHTS_MISMATCH,
    "Following the lock file would convert the model again, in a newer format.",
    "Add --update to convert it, or go back to the ktctl version that the lock file names.",
)
LOCK_FOLLOWED = Rule(
    "lock-followed",
    Kind.DEPLOYMENT,
    "The refused plan follows the lock file.",
    "`ktctl up PROFILE --update` plans afresh.",
    Severity.NOTE,
)
LOCK_NOT_WRITTEN = Rule(
    "lock-not-written",
    Kind.PERMISSION,
    "The lock file could not be written, so a later run may plan differently.",
    "Keep the profile in a folder that you can write to.",
    Severity.WARNING,
)
