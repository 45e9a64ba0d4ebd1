import pytest

from lever.config.credential_names import is_credential_name


@pytest.mark.parametrize("name", ["API_KEY", "X-Auth-Token", "accessToken", "OPENAIKEY", "AccountKey", "sslkey"])
def test_credential_name_is_recognized(name):
    assert is_credential_name(name)


@pytest.mark.parametrize("name", ["MONKEY", "hotkey", "PUBKEY", "SORT_KEY", "TOKEN_URL", "KEYBOARD"])
def test_similar_name_is_not_a_credential(name):
    assert not is_credential_name(name)
