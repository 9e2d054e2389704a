import pytest
import typer

from foredraft.api.settings import ServerSettings
from foredraft.cli.main import app
from foredraft.contracts.errors import SettingsError


def test_a_flag_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("FOREDRAFT_PORT", "9001")
    monkeypatch.setenv("FOREDRAFT_API_KEY", "one, two")
    monkeypatch.setenv("FOREDRAFT_LOG_FORMAT", "JSON")
    monkeypatch.setenv("FOREDRAFT_HOST", "")
    settings = ServerSettings.read(port=9002, log_format=None)
    assert (settings.host, settings.port, settings.log_format) == ("127.0.0.1", 9002, "json")
    assert settings.api_key == ("one", "two")
    assert "two" not in repr(settings)


def test_a_bad_value_is_named_in_both_spellings(monkeypatch):
    monkeypatch.setenv("FOREDRAFT_MAX_QUEUE", "many")
    with pytest.raises(SettingsError, match=r"--max-queue \(FOREDRAFT_MAX_QUEUE\)"):
        ServerSettings.read()


def test_an_empty_key_does_not_leave_the_server_open():
    with pytest.raises(SettingsError, match="--api-key is empty"):
        ServerSettings.read(api_key=[""])


def test_every_setting_has_a_flag_whose_help_shows_the_real_default():
    flags = {flag.name: flag for flag in typer.main.get_command(app).commands["serve"].params}
    for name, setting in ServerSettings.model_fields.items():
        default = setting.default
        shown = f"{default:g}" if isinstance(default, float) else str(default)
        assert not default or flags[name].show_default == shown
