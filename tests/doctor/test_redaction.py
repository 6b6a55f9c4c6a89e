import pytest

from ktctl.doctor.redaction import hide_identity, hide_secrets


@pytest.mark.parametrize(
    "text",
    [
        "--api-key swordfish",
        "--hf-token=swordfish",
        "['--api-key', 'swordfish']",
        "ServerArgs(port=1, api_key='swordfish', x=1)",
        'env={"MY_SECRET": "a swordfish"}',
        "env: HF_TOKEN: swordfish",
        "Authorization: Bearer swordfish",
        "http://me:swordfish@proxy.example:3128",
        "using hf_swordfishswordfish now",
        "https://cdn.example/f?X-Amz-Signature=swordfish&a=1",
    ],
)
def test_a_secret_is_starred(text):
    assert "swordfish" not in hide_secrets(text)


def test_a_secret_variables_value_is_starred_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "swordfish")
    assert hide_secrets("got swordfish and marlin", ["marlin"]) == "got *** and ***"


@pytest.mark.parametrize(
    "text", ["api_key=None, max_tokens=4096", "KeyError: 'blk.0'", "--max-total-tokens 40000"]
)
def test_other_text_is_left(text):
    assert hide_secrets(text) == text


def test_names_and_homes_are_replaced(monkeypatch):
    monkeypatch.setenv("LOGNAME", "quokka")
    monkeypatch.setenv("HOME", "/srv/people/q")
    text = r"/home/wombat/a C:\Users\numbat\b /srv/people/q/c /mnt/wombat/d quokka's bilby@mail.example"
    assert hide_identity(text) == r"~/a ~\b ~/c /mnt/<user>/d <user>'s <mail>"
