"""How a running server can be wrong."""

from ktctl.findings import Kind, Rule, Severity

WRONG_ANSWER = Rule(
    "wrong-answer",
    Kind.WRONG_OUTPUT,
    "The server runs, but gets most of five trivial questions wrong.",
    "Check the weights with `ktctl weights verify` and `ktctl doctor PROFILE`, or try a more precise "
    "placement.method. For a base model or random weights, set verify.known_answer to false.",
)
WRONG_ON_LONG_PROMPTS = Rule(
    "wrong-on-long-prompts",
    Kind.WRONG_OUTPUT,
    "The server answers a trivial question when it is asked alone, but not at the end of a long prompt.",
    "Turn GPU prefill off (placement.gpu_prefill_threshold: 0), keep the KV cache at 16 bits, "
    "or lower context to what the model was trained for.",
)
NOT_REPEATABLE = Rule(
    "not-repeatable",
    Kind.WRONG_OUTPUT,
    "Identical greedy requests, with no cache between them, got different answers.",
    "If others were using the server, verify again while it is idle. Otherwise suspect a race in the backend "
    "(turn GPU prefill off, or use one GPU) or failing memory.",
)
CACHE_CHANGES_ANSWER = Rule(
    "cache-changes-answer",
    Kind.WRONG_OUTPUT,
    "A prompt gets one answer from the prefix cache and another when it is computed afresh.",
    "Keep the KV cache at 16 bits (placement.kv_cache), or turn the prefix cache off in extra_args.",
)
WRONG_AFTER_LONG_PROMPT = Rule(
    "wrong-after-long-prompt",
    Kind.WRONG_OUTPUT,
    "A request gets a different answer after a longer one: the backend keeps state that it should not.",
    "Turn GPU prefill off (placement.gpu_prefill_threshold: 0), or try another runtime.version.",
)
EXPERT_CACHE_DAMAGED = Rule(
    "expert-cache-damaged",
    Kind.WRONG_OUTPUT,
    "An expert in VRAM is not what was copied there.",
    "Restart the server. If it recurs, set placement.expert_cache: off, and test the GPU's memory.",
)
CONTEXT_NOT_SERVED = Rule(
    "context-not-served",
    Kind.CONTEXT_LIMIT,
    "The server refuses prompts well within the planned context.",
    "Lower context or concurrency, and check that extra_args do not shrink the backend's token pool.",
)
CHAT_TEMPLATE_BROKEN = Rule(
    "chat-template-broken",
    Kind.BAD_FILE,
    "The chat template fails on a plain conversation, or leaves out one of its messages.",
    "Give the profile a working one with `chat_template: FILE`, or remove the one that it names.",
)
SYSTEM_PROMPT_LOST = Rule(
    "system-prompt-lost",
    Kind.QUALITY,
    "The chat template refuses or drops a system prompt, which coding agents depend on.",
    "Give the profile one that shows it, with `chat_template: FILE`.",
    Severity.WARNING,
)
SCHEMA_NOT_FOLLOWED = Rule(
    "schema-not-followed",
    Kind.DEPLOYMENT,
    "The server took a JSON schema, and answered with something else.",
    "Use a newer runtime.version, and check that extra_args do not turn its grammars off.",
)
ANSWERS_CHANGED = Rule(
    "answers-changed",
    Kind.DEPLOYMENT,
    "The same plan gives other log probabilities than at its first launch.",
    "Run `ktctl down NAME` and `ktctl up PROFILE -d`. If it recurs with intact weights, test the RAM.",
)
REFERENCE_RENEWED = Rule(
    "reference-renewed",
    Kind.QUALITY,
    "The same plan gives other log probabilities than at its first launch, and no damage was found.",
    "Nothing, after a change of hardware or driver. Otherwise run `ktctl weights verify`, and test the RAM.",
    Severity.WARNING,
)
TOOL_CALL_BROKEN = Rule(
    "tool-call-broken",
    Kind.WRONG_OUTPUT,
    "A streamed tool call did not make the round trip.",
    "The backend's tool-call parser or chat template does not match this model; choose one in extra_args.",
)
TOOL_NOT_CALLED = Rule(
    "tool-not-called",
    Kind.QUALITY,
    "The model did not complete a tool call when asked to, so tool calls are unchecked.",
    "Nothing, unless you need tools: then try a larger model or a more precise placement.method.",
    Severity.WARNING,
)
KNOWN_ANSWER_SKIPPED = Rule(
    "known-answer-skipped",
    Kind.QUALITY,
    "verify.known_answer is false, so nothing checked that the answers make sense.",
    "Remove that setting, unless this is a base model or has random weights.",
    Severity.WARNING,
)
CACHE_NOT_BYPASSED = Rule(
    "cache-not-bypassed",
    Kind.DEPLOYMENT,
    "The server reused a cached prompt although asked not to, so repeated runs prove less.",
    "Verify again while nobody else is using the server.",
    Severity.WARNING,
)
