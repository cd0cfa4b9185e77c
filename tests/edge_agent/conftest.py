import pytest

from pandfog.fog.settings import AgentSettings
from pandfog_edge.jobs.data_folder import DataFolder


@pytest.fixture
def machine(tmp_path):
    """Makes the settings and the data folder of a gateway that works alone."""

    def make(**gateway):
        gateway = {
            "lan_host": "127.0.0.1",
            "lan_port": 0,
            "min_free_gb": 0,
            "quiet_s": 0.6,
            "web": {"enabled": False},
        } | gateway
        settings = AgentSettings(name="box", data=tmp_path / "data", gateway=gateway)
        return settings, DataFolder(settings)

    return make
