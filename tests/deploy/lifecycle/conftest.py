import pytest

from tests.support.cli import ktctl
from tests.support.deployments import StandInSite, stop_everything


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def tidy_home(ktctl_home, shared_cache, monkeypatch):
    (ktctl_home / "cache").symlink_to(shared_cache)  # bandwidth is measured once
    monkeypatch.delenv("NOTIFY_SOCKET", raising=False)
    yield
    stop_everything()


@pytest.fixture
def site(tmp_path):
    return StandInSite(tmp_path)


@pytest.fixture
def running(site):
    result = ktctl("up", site.profile, "-d")
    assert result.status == 0, result.stderr
    return site
