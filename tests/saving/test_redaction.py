"""What counts as a secret, and what is left once it is dropped."""

from pathlib import Path

import pytest
import yaml

from batchwell.saving.redaction import HIDDEN, drop_hidden, redact


@pytest.mark.parametrize(
    ("url", "bare"),
    [
        ("https://amy:hunter2@host:8/a@b", "https://host:8/a@b"),
        ("https://hunter2@host/a", "https://host/a"),
        ("https://hunter2:x-oauth-basic@host/a", "https://host/a"),
        ("http://amy:hunter2@hunter2@host", "http://host"),
        ("http://amy:hunter2/hunter2#@host/a", "http://host/a"),
        ("sftp://amy:hunter2@host/a", "sftp://amy@host/a"),
        ("zip://*.tfrecord::simplecache::ftp://amy:hunter2@host/a", "zip://*.tfrecord::simplecache::ftp://amy@host/a"),
        ("https://host/a?X-Amz-Credential=hunter2&v=1&X-Amz-Signature=hunter2", "https://host/a?v=1"),
        ("https://host/a?sig=hunter2%3D&access_token=hunter2.hunter2", "https://host/a"),
    ],
)
def test_a_url_loses_its_secrets_and_nothing_else(url, bare):
    hidden = redact(url)
    assert "hunter2" not in hidden
    assert redact(hidden) == hidden
    assert redact(f"Cannot read '{url}', or {url}. Retry.") == f"Cannot read '{hidden}', or {hidden}. Retry."
    stored = yaml.safe_load(yaml.safe_dump({"data": {"files": ["a", hidden]}}))
    assert drop_hidden(stored) == ({"data": {"files": ["a", bare]}}, ["data.files.1"])


@pytest.mark.parametrize(
    "value",
    [
        "http://host:8000/a@b?version=3",
        "http://[::1]:8000/a@b",
        "abfs://container@account.dfs.core.windows.net/a",
        "github://owner:repository@main/a",
        "C:/data/a@b",
        "Pass token=... or api_key=None, and pad_token='<pad>'.",
        {"tokenizer": "a", "pad_token": "<pad>", "max_tokens": 5, "label_key": "y", "password_file": "a"},
        {"token": None, "use_auth_token": True, "storage_options": None, "folder": Path("a"), "sizes": (1, 2)},
        {"words": {"the": 0, "password": 1, "token": 2}, "names": ["secret", "password"]},
        {"columns": {"token": "word"}, "slots": {"password": {"kind": "text"}}, "lexicon": {"secret": "s iy"}},
    ],
)
def test_settings_stay(value):
    assert redact(value) == value
    assert drop_hidden(value) == (value, [])


@pytest.mark.parametrize("name", ["password", "db_password", "token", "hf_token", "api_key", "apiKey", "X-Api-Key"])
@pytest.mark.parametrize("secret", ["hunter2", 1234, ["amy", "hunter2"]])
def test_an_option_is_a_secret_by_its_name(name, secret):
    config = {"logger": [{"init_args": {name: secret, "project": "a"}}]}
    assert redact(config) == {"logger": [{"init_args": {name: HIDDEN, "project": "a"}}]}
    assert config["logger"][0]["init_args"][name] == secret
    assert drop_hidden(redact(config)) == (
        {"logger": [{"init_args": {"project": "a"}}]},
        [f"logger.0.init_args.{name}"],
    )


def test_only_harmless_storage_options_stay():
    options = {"anon": False, "key": "a", "odd": 1, "client_kwargs": {"region_name": "b", "odd": ["c"]}}
    kept, dropped = drop_hidden(redact({"storage_options": options | {"endpoint_url": "http://d:e@host"}}))
    assert kept["storage_options"] == {
        "anon": False,
        "client_kwargs": {"region_name": "b"},
        "endpoint_url": "http://host",
    }
    assert dropped == [f"storage_options.{name}" for name in ("key", "odd", "client_kwargs.odd", "endpoint_url")]
    assert redact({"data.storage_options.odd": "a"}) == {"data.storage_options.odd": HIDDEN}


@pytest.mark.parametrize(
    "text",
    [
        "Got {'secret': 'hunter2 hunter2', 'anon': False}",
        '--data.storage_options={"secret":"hunter2"}',
        "--data.storage_options.secret=hunter2 --seed=1",
        "Client(api_key='hunter2')",
        "Server=a;Password=hunter2;Port=1",
        Path("http://amy:hunter2@host/a").absolute(),
    ],
)
def test_a_message_that_quotes_options_loses_their_secrets(text):
    assert "hunter2" not in redact(text)
    assert redact(redact(text)) == redact(text)
