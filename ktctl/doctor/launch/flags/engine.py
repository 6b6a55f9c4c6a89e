"""The bundled engine's flags, as `ktctl export --to shell` writes them."""

import json
import re

from ktctl.doctor.launch.flags.translation import Translation
from ktctl.doctor.launch.servers import Launch
from ktctl.engine.config import API_KEY_VARIABLE, parse_pools


def translate(launch: Launch, env: dict[str, str], translation: Translation) -> None:
    translation.read(launch.arguments, lambda flag: flag, lambda name: name == "--trust-remote-code")
    translation.pin_path("model", "--model")
    translation.pin_api_key(env.pop(API_KEY_VARIABLE, None))
    if weights := translation.take("--weights"):
        if stored := re.search(r"-(\w+)-[0-9a-f]{10}$", weights.value):
            translation.pin("placement.method", stored[1], weights)
        else:
            translation.pin("weights.path", translation.locate(weights.value), weights)
    if option := translation.take("--pools"):
        try:
            pools = parse_pools(option.value)
        except ValueError:
            pools = []
        translation.pin("placement.threads", sum(len(pool.cpus) for pool in pools), option)
        translation.pin("placement.threadpools", len(pools), option)
    if option := translation.take("--sampling"):
        try:
            for key, value in json.loads(option.value).items():
                translation.pin(f"sampling.{key}", value, option)
        except (ValueError, AttributeError):
            translation.lose(option, "it is no JSON object")
    for flag, key in (("--aliases", "server.aliases"), ("--cors-origins", "server.cors_origins")):
        if option := translation.take(flag):
            translation.pin(key, option.value.split(","), option)
    translation.plan(translation.take("--saved-cache"), "ktctl chooses the file")
    translation.plan(translation.take("--mtp-file"), "ktctl finds the file beside the model")
    translation.pin_path("chat_template", "--chat-template")
    device = translation.take("--device")
    on_gpu = device is not None and device.value != "cpu"
    if on_gpu:
        translation.plan(device, "ktctl uses a GPU where there is one")
    else:
        translation.choose_gpus([])
    for flag, key in translation.backend.planned_flags.items():
        if re.fullmatch(r"[\w.]+", key) and (option := translation.take(flag)):
            is_unset = option.value == "0" and (not on_gpu or key == "placement.resident_experts")
            if option.value == "auto" or is_unset or (not on_gpu and key == "placement.kv_cache"):
                translation.plan(option, "the plan has no other use for it")
            else:
                translation.pin(key, option.value, option)
