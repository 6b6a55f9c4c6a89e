"""What can be wrong with a model, its files or the way to its hub."""

from ktctl.findings import Kind, Rule

MODEL_NOT_FOUND = Rule(
    "model-not-found",
    Kind.HUB_ACCESS,
    "The model is neither a folder on this machine nor a repository on the hub.",
    "Check the spelling of `model` and `revision`. For a private repository, set HF_TOKEN.",
)
BAD_CONFIG = Rule(
    "model-config-invalid",
    Kind.BAD_FILE,
    "The model's config.json is missing, malformed or lacks a dimension.",
    "Point `model` at the folder that holds the publisher's config.json, or download that file again.",
)
DENSE_MODEL = Rule(
    "model-is-dense",
    Kind.UNSUPPORTED_MODEL,
    "The model has no routed experts, and ktctl serves Mixture-of-Experts models only.",
    "Choose an MoE model (`ktctl models` lists some), or serve this one with llama.cpp, vLLM or SGLang.",
)
UNKNOWN_SHAPE = Rule(
    "model-shape-unknown",
    Kind.UNSUPPORTED_MODEL,
    "The config describes its experts or layers in a way that ktctl cannot size.",
    "Set `model` to a GGUF release of it, whose headers state the sizes.",
)
DAMAGED_FILE = Rule(
    "weights-file-damaged",
    Kind.WEIGHTS_CORRUPT,
    "A weights file is cut short, altered, or not in the format that its name promises.",
    "Delete the file and download it again.",
)
LFS_POINTER = Rule(
    "weights-are-lfs-pointers",
    Kind.WEIGHTS_CORRUPT,
    "A weights file is a Git LFS pointer: the repository was cloned without its large files.",
    "Run `git lfs pull` in that folder, or set `model` to the Hub id and let ktctl download it.",
)
MISSING_FILE = Rule(
    "weights-file-missing",
    Kind.WEIGHTS_CORRUPT,
    "A file or tensor that the model needs is not there.",
    "Finish the download, or set `model` to the Hub id and let ktctl fetch what is missing.",
)
UNSAFE_NAME = Rule(
    "weights-name-unsafe",
    Kind.SECURITY,
    "An index or a repository names a file outside the model's folder.",
    "Do not use this copy of the model; get it from its publisher.",
)
HUB_UNREACHABLE = Rule(
    "hub-not-answering",
    Kind.HUB_ACCESS,
    "The hub cannot be reached, stalls or keeps cutting the connection.",
    "Check the network, HF_ENDPOINT and HTTPS_PROXY, then run the command again. Finished work is kept.",
)
HUB_OFFLINE = Rule(
    "hub-offline-mode",
    Kind.HUB_ACCESS,
    "Offline mode is on, and the files are not in the cache.",
    "Unset HF_HUB_OFFLINE, or set `model` to a folder that holds the model.",
)
HUB_DENIED = Rule(
    "hub-access-denied",
    Kind.HUB_ACCESS,
    "The hub refuses access: the model is gated or private, or the token is wrong.",
    "Accept the model's terms on its hub page, and set HF_TOKEN to a token that may read it.",
)
HUB_RATE_LIMIT = Rule(
    "hub-too-many-requests",
    Kind.HUB_ACCESS,
    "The hub is limiting this address's requests.",
    "Set HF_TOKEN for a higher limit, or run the command again in a few minutes. Finished work is kept.",
)
